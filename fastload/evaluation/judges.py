"""Which judge asks which kind of head."""

from fastload.evaluation.classifiers import ClassJudge
from fastload.evaluation.features import Chosen
from fastload.evaluation.judgement import Judge
from fastload.evaluation.segmenters import MaskJudge
from fastload.loader.augment.recipes import CenterCrop
from fastload.models.heads import ClassHead, Head, PixelHead


def judge_for(head: Head, chosen: Chosen, view: CenterCrop, model: object) -> Judge:
    """It refuses data whose labels do not suit the head. `model` is its name in messages."""
    if isinstance(head, PixelHead):
        return MaskJudge(head, chosen, view, model)
    assert isinstance(head, ClassHead)
    return ClassJudge(head, chosen, view, model)
