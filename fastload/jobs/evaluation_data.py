"""Finding the labelled data by which a run is judged."""

from fastload.data.data_set import DataSet
from fastload.data.finding import is_there, open_bank_and_queries, open_data, validation_beside
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.classifiers import has_classes, require_labels_like
from fastload.evaluation.features import choose
from fastload.evaluation.queries import class_names, match_classes
from fastload.evaluation.segmenters import has_masks, require_masks
from fastload.evaluation.splitting import first_parts, has_any_of, open_queries
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.training.config.settings import RunSettings
from fastload.training.data.betons import BetonData, images_of
from fastload.training.data.labelled import LabelledData
from fastload.training.data.masked import MaskedData
from fastload.training.data.opening import EvaluationData
from fastload.training.data.training_data import TrainingData
from fastload.wording import option


def find_evaluation_data(
    data: TrainingData, named: Location | None, settings: RunSettings, cache: Cache
) -> EvaluationData | None:
    """By default, it is the validation splits of the training data."""
    if named is not None and isinstance(data, LabelledData | MaskedData):
        found = EvaluationData(_named_queries(data, named, cache))
    elif named is not None:
        found = _open_named(data, named, cache)
    else:
        sources = data.betons.sources if data.betons else []
        splits = [split for source in sources if (split := validation_beside(source, cache))]
        if not splits:
            return None
        found = EvaluationData(DataSet(splits))
    if isinstance(data, LabelledData | MaskedData):
        return found if _suits_a_head(found.queries, data, settings, is_named=named is not None) else None
    bank = data.betons if found.bank is None else found.bank
    assert bank is not None
    for each in (bank, found.queries):
        if not images_of(each, settings).class_count:
            if named:
                raise UsageError(
                    f"{option('eval_data')} needs class labels, one for each image, and {each} has none such. Name a "
                    "labelled, converted folder."
                )
            return None
    trained_on = data.pixels.only(settings.chosen_bands)
    for each in (bank, found.queries):
        each.pixels_of(settings.data.image_field).require_fit_for(trained_on, "This run's model", each)
    if bank.classes and not _has_classes_of(bank, found.queries):
        raise UsageError(
            f"{bank} and {found.queries} have different classes. Convert them together, as train/ and val/."
        )
    return found


def _named_queries(data: BetonData, named: Location, cache: Cache) -> DataSet:
    """A head needs no bank, so data without a val or test split can serve as a whole."""
    queries = open_queries(named, cache)
    if has_any_of(queries, first_parts(data.betons)):
        raise UsageError(
            f"{option('eval_data')} names {queries}, whose labels this run learns, and it has no val or test split. "
            f"Name other images, or convert with {option('val_fraction', 0.1)}."
        )
    return queries


def _suits_a_head(queries: DataSet, data: BetonData, settings: RunSettings, is_named: bool) -> bool:
    """A split without labels, as a competition's test split is, is passed over unless the user named it."""
    images, is_segmenter = images_of(queries, settings), isinstance(data, MaskedData)
    if not (is_named or (has_masks(images) if is_segmenter else has_classes(choose(images, settings.eval.queries)))):
        return False
    if is_segmenter:
        classes = list(require_masks(images).classes)
    else:
        require_labels_like(images, data.images.is_multi_label, "This run's model")
        classes = class_names(images)
    images.pixels.require_fit_for(data.pixels.only(settings.chosen_bands), "This run's model", queries)
    match_classes(classes, data.classes, queries, "this run's model")
    return True


def _open_named(data: TrainingData, named: Location, cache: Cache) -> EvaluationData:
    if data.betons and not named.is_dir():
        queries = open_data(named, cache)
        if validation_beside(queries.sources[0], cache) is None:  # The file holds only queries.
            beside = named.parent / "train.beton"
            has_bank = beside != named and is_there(beside)
            return EvaluationData(queries, open_data(beside, cache) if has_bank else None)
    bank, validation = open_bank_and_queries(named, cache)
    if validation is None:
        raise FastloadError(
            f"{named} has no val.beton or test.beton. Convert it with a val/ folder, or with "
            f"{option('val_fraction', 0.1)}."
        )
    return EvaluationData(validation, bank)


def _has_classes_of(bank: DataSet, queries: DataSet) -> bool:
    """A folder's splits share their classes, but appending may have given it more than its first files know."""
    shorter, longer = sorted((set(bank.classes), set(queries.classes)), key=len)
    return shorter <= longer
