"""Brings HDR and wide-gamut video to sRGB, as a player on an ordinary screen shows it.

The curves are those of ITU-R BT.2100. Reference white (203 nits, BT.2408) becomes nearly white, and what is brighter is
rolled off, with its hue kept.
"""

import numpy as np

# The code points of ITU-T H.273, which FFmpeg uses.
_PQ = 16
_HLG = 18
_UNSPECIFIED = 2
_BT2020 = 9
_DISPLAY_P3 = 12

#: From linear light in these primaries to that in BT.709's, which sRGB shares.
_TO_BT709 = {
    _BT2020: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    _DISPLAY_P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]], np.float32),
}
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_KNEE = 0.7  # Light below this share of white is left as it is.


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_srgb(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """uint8 sRGB from a picture (H, W, 3) of uint16 in the given transfer curve and primaries."""
    signal = signal.astype(np.float32) / 65535
    if transfer == _PQ:
        light = _pq_nits(signal) / _WHITE_NITS
    elif transfer == _HLG:
        light = _hlg_nits(signal) / _WHITE_NITS
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    is_hdr = transfer in (_PQ, _HLG)
    if is_hdr and primaries == _UNSPECIFIED:
        primaries = _BT2020
    if primaries in _TO_BT709:
        light = np.maximum(light @ _TO_BT709[primaries].T, 0)
    light = _roll_off(light) if is_hdr else np.minimum(light, 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    luma = scene @ _BT2020_LUMA
    return _HLG_PEAK_NITS * luma[..., None] ** 0.2 * scene


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Squeezes all light above the knee into what is left below 1, by the brightest channel of each pixel."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    excess = brightest - _KNEE
    room = 1 - _KNEE
    return light * (_KNEE + room * excess / (room + excess)) / brightest
