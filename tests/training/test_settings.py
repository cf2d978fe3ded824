import pytest

from fastload import FastloadError
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.methods.registry import BUILT_IN, name_in
from fastload.training.config import config_files
from tests.training.learners import from_set

CLEAN = "preset: tiny\nseed: 3\noptim:\n  base_lr: 1e-4  # café\nmodel:\n"


@pytest.mark.parametrize("name", config_files.preset_names())
def test_presets_are_valid_and_survive_saving(name):
    values = config_files.read_config(name)
    settings = BUILT_IN[name_in(values)].Settings(**values)
    assert type(settings)(**settings.model_dump(mode="json")) == settings


def test_set_changes_one_key_and_keeps_its_neighbours():
    settings = from_set("model.depth=5", "crops.global_scale=[0.5, 1]", "head.hidden=7", "ibot_head.prototypes=9")
    assert (settings.model.depth, settings.model.width, settings.crops.global_scale) == (5, 64, (0.5, 1.0))
    assert (settings.ibot_head.hidden, settings.ibot_head.prototypes) == (7, 9)


def test_a_later_source_is_not_overruled_by_an_earlier_ones_stronger_setting():
    earlier = {"steps": 5, "optim": {"peak_lr": 1, "warmup_steps": 2, "freeze_last_layer_steps": 3}}
    later = {"epochs": 2, "optim": {"base_lr": 0.5, "warmup": 0.5}}
    settings = config_files.settings_from(Dinov2Settings, earlier, later)
    optim = settings.optim
    assert (settings.steps, optim.peak_lr, optim.warmup_steps, optim.freeze_last_layer_steps) == (None, None, None, 3)
    assert config_files.settings_from(Dinov2Settings, later, earlier).optim.peak_lr == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    values = config_files.read_config(str(tmp_path / "a.yaml"))
    assert values["optim"]["base_lr"] == 0.0001
    assert Dinov2Settings(**values) == from_set("seed=3", "optim.base_lr=0.0001")


def test_yaml_that_is_not_unicode_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_bytes("seed: 3\ninit: модель.pth\n".encode("cp1251"))
    with pytest.raises(FastloadError, match="line 2 is not Unicode"):
        config_files.read_config(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("model.dept=3", "'model.dept'.*Did you mean 'depth'"),
        ("epocs=3", "Did you mean 'epochs'"),
        ("drop_path=0.1", "Did you mean 'model.drop_path'"),
        ("model.depth=deep", "'model.depth': got 'deep'"),
        ("compute.micro_batch=0", "'auto' or greater than 0"),
        ("model=3", "this is a section"),
        ("eval.resize=8", r"at least crops.global_size \(32\)"),
        ("model.heads=7", "multiple of heads"),
        ("model.patch_size=14", "patches of 14 px.*nearest is size=28"),
        ("size_schedule=[[0.5, 16], [0.2, 32]]", "rising shares"),
        ("size_schedule=[[0.5, 20]]", "size_schedule cannot have 20 px"),
        ("adapt=lora", "weights with `init`"),
        ("seed", "KEY=VALUE"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(FastloadError, match=message):
        from_set(assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [(CLEAN + "seed: 4\n", "line 6.*'seed' is given twice"), ("", "must hold settings"), ("preset:", "unknown preset")],
)
def test_doubled_and_missing_values_are_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(FastloadError, match=message):
        config_files.read_config(str(tmp_path / "a.yaml"))
