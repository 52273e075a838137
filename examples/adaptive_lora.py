"""Let a LoRA-style adapter find its own rank: python examples/adaptive_lora.py

The adapter u v^T starts with 16 pairs and u = 0. The update that it must learn has rank 3.
"""

import torch

import rankwise as rw

INPUTS, OUTPUTS, SAMPLES, START_RANK, TRUE_RANK = 48, 32, 4000, 16, 3
STEP = 0.01
STEPS_PER_STAGE = 200


def make_task():
    """Training and validation samples of a layer's missing output, which is of low rank."""
    update = torch.randn(OUTPUTS, TRUE_RANK) @ torch.randn(TRUE_RANK, INPUTS) / INPUTS**0.5
    x = torch.randn(2, SAMPLES, INPUTS)
    y = x @ update.T + 0.1 * torch.randn(2, SAMPLES, OUTPUTS)
    return (x[0], y[0]), (x[1], y[1])


def loss(u, v, samples):
    x, y = samples
    return torch.nn.functional.mse_loss(x @ v @ u.T, y)


def train(u, v, samples, lam):
    """One stage. Its optimiser is new, since pruning a pair outdates the old moments."""
    optimiser = torch.optim.Adam([u, v], lr=STEP)
    for _ in range(STEPS_PER_STAGE):
        optimiser.zero_grad()
        loss(u, v, samples).backward()
        optimiser.step()
        _, _, keep = rw.threshold_and_balance(u, v, STEP, lam, inplace=True)
    return keep


def lam_for_weakest(u, v):
    """The lam whose threshold, 4 STEP lam, lies just above the weakest active pair."""
    sizes = (u.square().sum(0) + v.square().sum(0)).detach()
    return 1.001 * float(sizes[sizes > 0].min()) / (4 * STEP)


def main(seed=0):
    torch.manual_seed(seed)
    training, validation = make_task()
    dense = torch.linalg.lstsq(*training).solution
    dense_loss = float(loss(torch.eye(OUTPUTS), dense, validation))
    print(f"dense fit: validation loss {dense_loss:.5f}\n\n{'lam':>8}{'rank':>6}{'loss':>10}")

    u = torch.nn.Parameter(torch.zeros(OUTPUTS, START_RANK))
    v = torch.nn.Parameter(torch.randn(INPUTS, START_RANK) / INPUTS**0.5)
    lam, stages = 0.0, []
    while True:
        # Train under a far lower threshold, so that no pair dies of a passing dip.
        keep = train(u, v, training, lam / 100)
        fit = u.detach()[:, keep], v.detach()[:, keep]
        stages.append((int(keep.sum()), float(loss(*fit, validation))))
        print(f"{lam:8.1f}{stages[-1][0]:6}{stages[-1][1]:10.5f}")
        if stages[-1][1] > 1.05 * stages[0][1] or stages[-1][0] <= 1:
            break
        lam = lam_for_weakest(u, v)
        rw.threshold_and_balance(u, v, STEP, lam, inplace=True)

    rank, final_loss = min(stage for stage in stages if stage[1] <= 1.05 * stages[0][1])
    print(f"\nlowest rank within 5% of the starting fit: {rank}, at loss {final_loss:.5f}")
    return rank, final_loss, dense_loss


if __name__ == "__main__":
    main()
