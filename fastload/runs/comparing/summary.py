"""The comparison as plain values, which `compare` returns and from which the table is made."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastload.runs.answers import MEASURES
from fastload.runs.comparing.pairing import POWER, Entry, name_of_measure
from fastload.runs.comparing.records import ELAPSED, RunRecord
from fastload.wording import counted, examples

Summary = dict[str, Any]
Row = dict[str, Any]

MEASURE_NAMES = MEASURES | {"effective_rank": "effective rank"}
_HOW_TO_PAIR = "`fastload eval MODEL --against OTHER` measures two runs on the same queries, and tests them."


def summarise(sets: Sequence[Sequence[Entry]], notes: Sequence[str]) -> Summary:
    entries = [entry for members in sets for entry in members]
    differing = _differing_keys([entry.record for entry in entries])
    return {
        "runs": [
            _row(entry, members, number, differing) for number, members in enumerate(sets, 1) for entry in members
        ],
        "differing": differing,
        "verdicts": [*(_verdict(members) for members in sets if len(members) > 1), *_on_the_tests(sets)],
        "notes": [*_on_each_run(entries), *_on_unpaired_runs(sets), *notes],
    }


def _differing_keys(records: Sequence[RunRecord]) -> list[str]:
    """A setting that a run lacks, being of another method or release, is no difference."""
    values: dict[str, list[Any]] = {}
    for record in records:
        for key, value in record.settings.items():
            values.setdefault(key, []).append(value)
    return [key for key, found in values.items() if any(value != found[0] for value in found)]


def _row(entry: Entry, members: Sequence[Entry], number: int, differing: Sequence[str]) -> Row:
    record, answers, test = entry
    lines, settings = [line for line in record.lines if line["step"] <= record.step], record.settings
    return {
        "name": record.name,
        "step": record.step,
        "total_steps": record.total_steps,
        "finished": record.last_step == record.total_steps,
        "minutes": settings.get("minutes"),
        "extended_at": list(record.metadata.get("earlier_lengths", ())),
        "method": record.method,
        "data": record.data_name or None,
        "data_fingerprint": record.metadata.get("data"),
        "world_sizes": sorted({line["world_size"] for line in lines if "world_size" in line}),
        "training_seconds": (lines and lines[-1][ELAPSED]) or (None if record.step else 0.0),
        "settings": {key: settings[key] for key in differing if key in settings},
        "measure": record.measure,
        "value": record.measure and record.evaluation[record.measure],
        "interval": answers and list(answers.interval()),
        "queries": answers and answers.count,
        "query_set": answers and number,
        "against": test and {"name": members[0].record.name, **test._asdict()},
    }


def _verdict(members: Sequence[Entry]) -> str:
    best, *others = members
    assert best.answers is not None
    measure = name_of_measure([str(entry.record.measure) for entry in members])
    ties = [entry.record.name for entry in others if entry.test and not entry.test.beyond_noise]
    if not ties:
        finding = f"Its lead over {others[0].record.name if len(others) == 1 else 'all others'} is beyond the noise."
    else:
        rest = ", and beats the rest" if len(ties) < len(others) else ""
        finding = f"It ties with {examples(ties)} within the noise{rest}."
    return (
        f"On the same {best.answers.describe_queries()}, {best.record.name} has the highest {measure}, "
        f"{best.answers}. {finding}"
    )


def _on_the_tests(sets: Sequence[Sequence[Entry]]) -> Iterator[str]:
    tests = [entry.test for members in sets for entry in members if entry.test]
    if any(len(members) > 2 for members in sets):
        yield "Each p allows for the number of runs, and for the best having been picked from them."
    if any(test.queries_to_settle for test in tests):
        yield (
            f'"To settle" is the number of queries that would show a difference of the measured size {POWER:.0%} of '
            "the time. The true difference may be smaller, or none."
        )
    if tests:
        yield (
            "The tests count only the noise of the queries. Seeds add their own, so repeat close runs with other "
            "seeds before you credit a setting."
        )


def _on_each_run(entries: Sequence[Entry]) -> list[str]:
    """Runs that need the same sentence share it."""
    names: dict[str, list[str]] = {}
    for entry in entries:
        for text in filter(None, (entry.record.note, _why_not_paired(entry))):
            names.setdefault(text, []).append(entry.record.name)
    return [f"{examples(runs)}: {text}" for text, runs in names.items()]


def _why_not_paired(entry: Entry) -> str:
    record = entry.record
    if entry.answers:
        return ""
    if record.measure == "effective_rank":
        return "There were no labels, and an effective rank does not say which model is better."
    if record.measure:
        return "An earlier release measured this, and stored no answers for an interval or a test."
    if record.evaluation:
        return f"The model's outputs at step {record.step:,} were not finite, so there is no measure."
    if not record.evaluations:
        return "There is no evaluation in the metrics."
    latest = record.evaluations[-1]["step"]
    return f"Step {record.step:,} was not evaluated. For the latest step that was, add @{latest} to the folder's name."


def _on_unpaired_runs(sets: Sequence[Sequence[Entry]]) -> Iterator[str]:
    if (count := sum(members[0].answers is not None for members in sets)) > 1:
        yield (
            f"There are {counted(count, 'set')} of queries or measures, and values from two of them cannot be "
            "compared. Runs are paired if they have the same evaluation data, labels and `eval.queries`."
        )
    if len(sets) > 1:
        yield _HOW_TO_PAIR
    elif len(sets[0]) == 1:
        yield "There is only one run. Name another, or another step of this one, as RUN@STEP."
