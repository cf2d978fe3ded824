"""The settings of classifying. A preset or the defaults always lie between these values and the user's own."""

from pydantic import Field

from fastload.methods.supervised.settings import SupervisedSettings
from fastload.settings import Settings, Share


class LossSettings(Settings):
    smoothing: Share = 0.1
    # With 1, the model learns to answer as if all classes were equally common. With 0, it favours the common ones.
    balance: Share = 1.0


class ClassifySettings(SupervisedSettings):
    method: str = "classify"
    loss: LossSettings = Field(default_factory=LossSettings)
