"""Old import path."""

from fxquant.custom_quantizer.uncalibrated import mark_uncalibrated

mark_missed = mark_uncalibrated
