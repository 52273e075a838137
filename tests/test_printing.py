"""What results and errors say."""

import numpy as np
import pandas as pd
import pytest

import rankwise as rw


def test_fits_print_their_values_alike_on_every_backend(backend):
    w = backend.array(np.diag([4.0, 3, 0, 0, 0, 0, 0, 0]))
    assert repr(rw.mp_fit(w)) == "MPFit(sigma=0, lower=0, upper=0, ks=1, spikes=2, soft_rank=0)"
    assert repr(rw.power_law_fit(w)) == (
        "PowerLawFit(alpha=nan, xmin=nan, ks=nan, tail_size=0, stderr=nan)"
    )
    assert repr(rw.spectrum(w)) == "Spectrum(shape=(8, 8), singular_values=[4, 3, 0, ..., 0, 0, 0])"


@pytest.mark.parametrize("function", [rw.mp_fit, rw.power_law_fit, rw.spectrum])
def test_a_batch_prints_in_a_few_short_lines(rng, function):
    lines = repr(function(1e-9 * rng.normal(size=(50, 30, 20)))).splitlines()
    assert len(lines) < 20
    assert max(map(len, lines)) <= 80


def test_text_in_a_frame_is_named_by_its_column():
    frame = pd.DataFrame({"ok": [True, None], "hp": ["95", "?"], "day": pd.Timestamp("2020-01-02")})
    with pytest.raises(TypeError, match=r"only: column 'hp' holds '\?', column 'day' holds '2020"):
        rw.complete(frame)


def test_a_rank_at_the_limit_is_not_put_down_to_the_noise(rng):
    x = rng.normal(size=(200, 40)) * 0.7 ** np.arange(40) @ rng.normal(size=(40, 40))
    assert "rank 20 set by the noise fit's limit" in repr(rw.factorize(x))
