"""Messages name options as their reader types them, and count in good English."""

import ast
import inspect
import pickle
import re
import sys
from functools import cache
from pathlib import Path

import pytest

import fastload
from fastload import FastloadError, api
from fastload.storage.cache import Cache
from fastload.terminal import say
from fastload.wording import Caller, called_by, counted, option, option_list, worded
from tests import commands
from tests.converters.packing import files_in
from tests.pictures import encoded, picture

ROOT = Path(__file__).parents[1]
COMMANDS = [getattr(api, name) for name in api.__all__]
KEYWORDS = {name for function in (*COMMANDS, fastload.Loader) for name in inspect.signature(function).parameters}
ON_THE_COMMAND_LINE = Caller(is_command_line=True)


@cache
def source_nodes():
    """Each node of the source's syntax trees, with its place. Docstrings are left out."""
    found = []
    for path in [*ROOT.glob("fastload/**/*.py"), *ROOT.glob("converters/**/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr) and is_text(node.value)}
        found += [(str(path.relative_to(ROOT)), node) for node in nodes if node not in docstrings]
    return found


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_no_message_spells_out_a_flag():
    flags = "|".join(name.replace("_", "-") for name in KEYWORDS)
    # A whole command line has flags in any message. They follow the program's name, or have an equals sign.
    in_no_command = "(?<!gdal_translate )(?<!fastload demo )(?<!fastload eval MODEL )"
    raw = re.compile(rf"(?<![\w-]){in_no_command}--(no-)?({flags})(?![\w=-])")
    found = [(file, node.value) for file, node in source_nodes() if is_text(node) and raw.search(node.value)]
    assert found == [("fastload/cluster/slurm.py", "--whole")]  # That one is srun's.


def test_every_named_option_exists():
    calls = [node for _, node in source_nodes() if isinstance(node, ast.Call) and ast.unparse(node.func) == "option"]
    named = {call.args[0].value for call in calls if is_text(call.args[0])}
    assert len(named) > 50
    assert named - KEYWORDS == set()


def test_no_message_puts_a_count_before_a_fixed_plural():
    nouns = re.compile(
        r" (images|samples|steps|ranks|nodes|GPUs|files|rows|tensors|labels|parts|bands|tiles|classes)\b(?!/)"
    )
    # A limit is never 1, and a fraction's noun is plural anyway. Some words before these nouns are not counts at all.
    no_count = re.compile(r"(\w+\.)*_?[A-Z_]+\b|kind$|suffix$|counts$|.*\.name$")
    found = []
    for file, node in source_nodes():
        # These two texts are stored in checkpoints, and compared on resuming.
        if is_text(node) and re.search(r"[a-z]\(e?s\)(\s|[.,;:]\s|$)", node.value) and node.value != " core(s)":
            found.append((file, node.value))
        if isinstance(node, ast.JoinedStr) and not ast.unparse(node).endswith(" samples of '"):
            texts = ["", *(part.value if is_text(part) else None for part in node.values)]
            found += [
                (file, ast.unparse(node))
                for before, part, after in zip(texts, node.values, texts[2:], strict=False)
                if not is_text(part) and nouns.match(after or "") and not no_count.match(ast.unparse(part.value))
                if before not in ("/", " of ", " of the ", " and ")
            ]
    assert found == []


def test_counts():
    nouns = "step", "class", "micro-batch", "query", "array"
    assert [counted(1, noun) for noun in nouns] == ["1 step", "1 class", "1 micro-batch", "1 query", "1 array"]
    assert [counted(0, noun) for noun in nouns] == ["0 steps", "0 classes", "0 micro-batches", "0 queries", "0 arrays"]
    assert [counted(count, "file is", "files are") for count in (1, 1000)] == ["1 file is", "1,000 files are"]


@pytest.mark.parametrize(
    ("mark", "flag", "keyword"),
    [
        (option("max_side"), "--max-side", "`max_side`"),
        (option("max_side", 1), "--max-side 1", "max_side=1"),
        (option("cache_gb", 0), "--cache-gb 0", "cache_gb=0"),
        (option("extend", True), "--extend", "extend=True"),
        (option("balance", False), "--no-balance", "balance=False"),
        (option("labels", ""), "--labels ''", 'labels=""'),
        (option("labels", Path('my "é".csv')), "--labels 'my \"é\".csv'", r'labels="my \"é\".csv"'),
        (option("ignore", ("a", "*b")), "--ignore a --ignore '*b'", 'ignore=["a", "*b"]'),
        (option("set", {"compute.compile": False}), "--set compute.compile=false", 'set={"compute.compile": False}'),
        (option_list({"wire": "int2", "sync_every": 4}), "--wire int2 --sync-every 4", 'wire="int2", sync_every=4'),
    ],
)
def test_an_option_is_worded_where_it_is_shown(mark, flag, keyword, capsys):
    assert str(FastloadError(f"Pass {mark}.")) == f"Pass {keyword}."
    with called_by(ON_THE_COMMAND_LINE):
        say(f"Pass {mark}.")
    assert capsys.readouterr().err == f"Pass {flag}.\n"


def test_an_error_carries_its_options_to_another_process():
    error = pickle.loads(pickle.dumps(FastloadError(f"Lower {option('batch_size')}.", "Or wait.")))
    assert error.options == {"batch_size"}
    with called_by(ON_THE_COMMAND_LINE):
        assert str(FastloadError(*error.lines)) == "Lower --batch-size.\nOr wait."


@pytest.mark.parametrize("name", ["a --out b", "--max-side 512", option("out").replace("\0", ""), "`out`"])
def test_a_users_own_text_is_never_reworded(name, tmp_path):
    with pytest.raises(FastloadError) as raised:
        fastload.convert(tmp_path / name, out=tmp_path / "out")
    assert str(tmp_path / name) in str(raised.value)
    with called_by(ON_THE_COMMAND_LINE):
        assert worded(f"{name} {option('out')}") == f"{name} --out"


@pytest.mark.parametrize("text", ["\0", '\0fastload option {"out": }\0', option("labels", option("out"))[1:]])
def test_what_only_resembles_a_mark_stays(text):
    assert worded(text) == text


def test_another_commands_option_is_given_its_command(monkeypatch):
    def refuse(*arguments):
        raise FastloadError(f"Cut it up with {option('tile', 256)}.", f"Convert it with {option('tile', 256)}.")

    monkeypatch.setattr("fastload.evaluation.splitting.open_queries", refuse)
    with pytest.raises(FastloadError) as raised:
        fastload.evaluate("model", "data")
    assert str(raised.value) == "Cut it up with convert's tile=256.\nConvert it with tile=256."


def test_convert_names_keywords_in_errors_and_advice(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").write_bytes(encoded(picture(0)))
    fastload.convert(tmp_path / "images", out=tmp_path / "out", ignore="none such")
    assert 'ignore="none such" fits no file' in capsys.readouterr().err
    with pytest.raises(FastloadError, match=r"Pass overwrite=True to replace it or append=True .* another `out`"):
        fastload.convert(tmp_path / "images", out=tmp_path / "out")


def test_the_loader_names_its_own_keyword_for_the_cache(tmp_path):
    (tmp_path / "file").touch()
    cache = pickle.loads(pickle.dumps(Cache(tmp_path / "file", 1, "cache_dir")))
    with pytest.raises(FastloadError, match="another folder with `cache_dir`, or keep nothing with cache_gb=0"):
        cache.read("0" * 32, 0, 1)


TWO_CALLERS = """
import sys, time, torch.distributed as dist, fastload
from fastload.wording import Caller, called_by, option

def work():
    if dist.get_rank() == 0:
        raise fastload.FastloadError(f"Lower {option('batch_size')}.")
    time.sleep(100)

if __name__ == "__main__":
    node = int(sys.argv[2])
    with called_by(Caller(is_command_line=node == 0)):
        try:
            fastload.launch(work, nodes=2, addr=sys.argv[1], node_rank=node)
        except fastload.FastloadError as error:
            print(error)
"""


def advise_and_fail():
    say(f"Try {option('wire', 'int8')}.")
    raise FastloadError(f"Lower {option('batch_size')}.")


def test_spawned_ranks_word_their_messages_for_their_launchers_caller(capfd):
    with called_by(ON_THE_COMMAND_LINE), pytest.raises(FastloadError, match="Lower --batch-size") as raised:
        fastload.launch(advise_and_fail, procs_per_node=1)
    assert raised.value.options == {"batch_size"}
    assert "Try --wire int8." in capfd.readouterr().err


def test_each_node_words_a_ranks_error_for_its_own_caller(tmp_path):
    """Only node 0 is run from the command line, and only its rank fails."""
    (tmp_path / "node.py").write_text(TWO_CALLERS)
    address = commands.free_address()
    with commands.started(*([sys.executable, "node.py", address, node] for node in (0, 1)), cwd=tmp_path) as nodes:
        assert [output for output, _ in commands.finished(nodes)] == ["Lower --batch-size.\n", "Lower `batch_size`.\n"]


def test_the_help_can_be_printed_in_any_locale():
    assert all(function.__doc__.isascii() for function in COMMANDS)


def test_commands_work_under_an_ascii_locale(tmp_path):
    for number in range(7):
        (folder := tmp_path / f"images/猫{number}").mkdir(parents=True)
        (folder / "é.jpg").write_bytes(encoded(picture(number)))
    (folder / "ü.jpg").write_bytes(b"broken")
    fastload.convert(tmp_path / "images", out=tmp_path / "out")
    options = {"env": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, "cwd": tmp_path, "fresh": True}
    assert r"classes      7: \u732b0" in commands.fastload("inspect", "out", **options)[0]
    assert "1 skipped" in commands.fastload("convert", "images", "--out", "again", **options)[1]
    assert files_in(tmp_path / "again") == files_in(tmp_path / "out")
