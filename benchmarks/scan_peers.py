"""The peers' side of scan.py, each run by a Python that has it: FUNCTION ARGUMENTS"""

import sys

DIFFRACT_METRICS = [
    *("stable_rank", "effective_rank", "hard_rank", "frob_norm", "l2_norm", "nuclear_norm"),
    *("mp_soft_rank", "mp_ks", "mp_bulk_std", "mp_num_spikes", "pl_alpha", "pl_esd_xmin", "pl_ks"),
]


def diffract(folder, output):
    from diffract import Session
    from safetensors.numpy import load_file

    with Session(profile="ram") as session:
        session.models.add(load_file(f"{folder}/model.safetensors"), model_id="model")
        session.compute.apply(*DIFFRACT_METRICS)
        session.results.export_metrics(*DIFFRACT_METRICS, export_format="pandas").to_csv(output)


def weightwatcher(folder, output):
    from transformers import AutoModel
    from weightwatcher import WeightWatcher

    WeightWatcher(model=AutoModel.from_pretrained(folder)).analyze(mp_fit=True).to_csv(output)


def values(w):
    import numpy as np

    return np.linalg.svdvals(w if w.shape[0] >= w.shape[1] else w.T)


def minus(tuned, base):
    from safetensors.numpy import load_file

    tuned, base = load_file(tuned), load_file(base)
    for name in tuned.keys() & base.keys():
        if tuned[name].ndim == 2:
            print(name, values(tuned[name] - base[name]).sum())


def axes():
    from matplotlib.figure import Figure

    return Figure().add_subplot()


def depth(model, output):
    from safetensors.numpy import load_file

    spectra, ax = [values(w) for w in load_file(model).values() if w.ndim == 2], axes()
    ax.plot([s @ s / s[0] ** 2 for s in spectra])
    ax.figure.savefig(output, dpi=150)


def histogram(model, name, output):
    from safetensors import safe_open

    with safe_open(model, "numpy") as file:
        w, ax = file.get_tensor(name), axes()
    ax.hist(values(w) ** 2 / max(w.shape), bins=100)
    ax.figure.savefig(output, dpi=150)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
