"""The peers' side of scan.py, each run by a Python that has it: PEER FOLDER OUTPUT.csv"""

import sys

DIFFRACT_METRICS = [
    *("stable_rank", "effective_rank", "hard_rank", "frob_norm", "l2_norm", "nuclear_norm"),
    *("mp_soft_rank", "mp_ks", "mp_bulk_std", "mp_num_spikes", "pl_alpha", "pl_esd_xmin", "pl_ks"),
]


def diffract(folder):
    from diffract import Session
    from safetensors.numpy import load_file

    with Session(profile="ram") as session:
        session.models.add(load_file(f"{folder}/model.safetensors"), model_id="model")
        session.compute.apply(*DIFFRACT_METRICS)
        return session.results.export_metrics(*DIFFRACT_METRICS, export_format="pandas")


def weightwatcher(folder):
    from transformers import AutoModel
    from weightwatcher import WeightWatcher

    return WeightWatcher(model=AutoModel.from_pretrained(folder)).analyze(mp_fit=True)


if __name__ == "__main__":
    peer, folder, output = sys.argv[1:]
    {"diffract": diffract, "weightwatcher": weightwatcher}[peer](folder).to_csv(output)
