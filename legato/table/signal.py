"""Rows for Fourier transforms, windows and filters."""

import numpy as np

from legato.table.row import Row, floats, given


def by_numpy(function, **options):
    """A transform of NumPy's, on arrays whose last axis holds the parts of a complex number."""

    def reference(x, *_):
        z = function(x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0], **options)
        parts = [z.real, z.imag] if np.iscomplexobj(z) else [z]
        return np.stack(parts, -1).astype(x.dtype)

    return reference


ROWS = [
    Row("DFT", floats("n", "h", "m", 2), opset=17, reference=by_numpy(np.fft.fft, axis=1)),
    Row("DFT", floats("h", "n", 1), 10, 0, onesided=1, tag="real-padded",
        reference=by_numpy(np.fft.rfft, n=10, axis=0)),
    Row("DFT", floats("n", "h", 2), 5, inverse=1, tag="inverse-cut",
        reference=by_numpy(np.fft.ifft, n=5)),
    Row("DFT", floats("n", "h", 2), inverse=1, onesided=1, tag="to-real",
        reference=by_numpy(np.fft.irfft)),
    Row("DFT", floats("n", 590, 1), 600, onesided=1, tag="long",
        reference=by_numpy(np.fft.rfft, n=600)),
    Row("DFT", floats("n", 521, 2), tag="long-prime", reference=by_numpy(np.fft.fft)),
    Row("STFT", floats("n", "w", 1), 2, floats(4)),
    Row("STFT", floats("n", "w", 2), given(3, np.int64), None, 3, onesided=0, tag="complex"),
    Row("HannWindow", 8),
    Row("HammingWindow", 7, periodic=0, opset=17, tag="old"),
    Row("HammingWindow", 7),
    Row("HammingWindow", 6, alpha=0.6, beta=0.3, tag="coefficients"),
    Row("BlackmanWindow", given(9, np.int64), periodic=0),
    Row("MelWeightMatrix", 12, 64, 16000, np.float32(100), np.float32(7000)),
]  # fmt: skip
