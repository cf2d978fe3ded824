"""report.html: one file with no script and no outside resource."""

import re
from collections.abc import Sequence
from html import escape, unescape
from pathlib import Path

from PIL import Image

from fastload.files import write_atomically
from fastload.runs import charts, metrics, pages
from fastload.runs.metrics import Line
from fastload.terminal import printable

_TITLES = {
    "lr": "Learning rate",
    "images_per_s": "Samples per second, all ranks",
    "mfu": "MFU: the share of the GPUs' peak arithmetic",
    "network_wait": "Time spent waiting for the network",
    "effective_rank": "Effective rank of the features",
    "teacher_entropy": "Teacher entropy, nats",
    "prototypes_used": "Prototypes in use, per micro-batch",
}
_FIRST_PICTURE, _LATEST_PICTURE = "pictures/start.jpg", "pictures/latest.jpg"
_STEPS_AND_OVERVIEW = re.compile(r"<p>Step [\d,]+ of ([\d,]+)</p><pre>(.*?)</pre>", re.DOTALL)
_STYLE = """
pre{background:#f1f3f5;padding:10px;white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(330px,100%),1fr));gap:0 24px}
svg text{font-size:11px;fill:#495057}small{margin-right:10px;white-space:nowrap}li,.failure{color:#9a3412}
td,th{padding:2px 16px 2px 0;text-align:right}.bar{display:flex;width:min(360px,30vw);height:12px}
.verdict{font-size:17px;border-left:4px solid #1971c2;padding-left:12px}
figure{display:inline-block;margin:0 24px 8px 0}@media(max-width:600px){td:last-child{display:none}}
"""


def keep_picture(run: Path, step: int, picture: Image.Image) -> None:
    """The report shows what the model saw at step 0, and at its latest evaluation."""
    (run / _FIRST_PICTURE).parent.mkdir(exist_ok=True)
    write_atomically(run / (_LATEST_PICTURE if step else _FIRST_PICTURE), pages.as_jpeg(picture))


def write_report(
    run: Path, lines: Sequence[Line], total_steps: int, overview: str, crops: str, failure: str = ""
) -> None:
    """`crops` is a picture's data URL, or empty."""
    step = lines[-1]["step"] if lines else 0
    advice = "".join(
        f"<li>Step {line['step']:,}: {escape(text)}</li>" for line in lines for text in line.get("advice", ())
    )
    drawn = "".join(charts.chart(title, keys, lines) for title, keys in _charts(lines).items())
    verdict = metrics.latest_verdict(lines)
    body = [
        f"<h2>The run failed</h2><pre class=failure>{escape(failure)}</pre>" if failure else "",
        f"<p class=verdict>{escape(verdict)}</p>" if verdict else "",
        f"<p>Step {step:,} of {total_steps:,}</p><pre>{escape(overview)}</pre>",
        f"<h2>Advice</h2>{f'<ul>{advice}</ul>' if advice else '<p>None.</p>'}<div class=charts>{drawn}</div>",
        _what_the_model_sees(run, lines),
        _time_split(lines),
        f'<h2>Images and their crops</h2><img alt="Images beside their crops" src="{crops}">' if crops else "",
    ]
    is_running = step < total_steps and not failure
    write_atomically(run / "report.html", pages.page(str(run), _STYLE, "".join(body), refreshes=is_running))


def record_failure(run: Path, lines: Sequence[str]) -> None:
    """Rewrites the report with the reason and the last metrics. The ranks are gone, so the old page gives the rest."""
    page = (run / "report.html").read_text(encoding="utf-8")
    if found := _STEPS_AND_OVERVIEW.search(page):
        crops = re.search(r'<img alt="Images beside their crops" src="(.*?)"', page)
        total_steps, failure = int(found[1].replace(",", "")), "\n".join(map(printable, lines))
        write_report(run, metrics.read(run), total_steps, unescape(found[2]), crops[1] if crops else "", failure)


def total_steps_of(run: Path) -> int | None:
    """Reads a run's length from its report."""
    path = run / "report.html"
    found = _STEPS_AND_OVERVIEW.search(path.read_text(encoding="utf-8", errors="replace")) if path.is_file() else None
    return int(found[1].replace(",", "")) if found else None


def _what_the_model_sees(run: Path, lines: Sequence[Line]) -> str:
    latest = max((line["step"] for line in lines if "effective_rank" in line), default=0)
    captions = {_FIRST_PICTURE: "At the start"} | ({_LATEST_PICTURE: f"At step {latest:,}"} if latest else {})
    figures = "".join(
        f'<figure><figcaption>{caption}</figcaption><img alt="What the model sees. {caption}" '
        f'src="{pages.data_url((run / name).read_bytes())}"></figure>'
        for name, caption in captions.items()
        if (run / name).exists()
    )
    explanation = (
        "Each row has an image and, at its end, the images nearest to it. In between, similar colours mark patches "
        "with similar features, and bright patches are those that a ViT attends to."
    )
    return f"<h2>What the model sees</h2><p>{explanation}</p>{figures}" if figures else ""


def _charts(lines: Sequence[Line]) -> dict[str, list[str]]:
    """The keys that each chart shows, by its title. Each of a method's own measures gets a chart."""
    keys = dict.fromkeys(key for line in lines for key in line if not key.startswith("grad_norm_"))
    accuracies = [key for key in keys if key.startswith("knn_")]
    others = [key for key in keys if key in _TITLES or key not in {"loss", *accuracies, *metrics.TRAINER_KEYS}]
    return {"Loss": ["loss"], "k-NN accuracy": accuracies} | {_TITLES.get(key, key): [key] for key in others}


def _time_split(lines: Sequence[Line]) -> str:
    recent = [line for line in lines[-20:] if "rank_data_wait" in line]
    recent = [line for line in recent if line["world_size"] == recent[-1]["world_size"]]
    rows = ""
    for rank in range(recent[-1]["world_size"] if recent else 0):
        shares = [
            sum(line[f"rank_{kind}"][rank] for line in recent) / len(recent)
            for kind in ("compute", "data_wait", "communication")
        ]
        bar = "".join(
            f'<i style="width:{share:.1%};background:{colour}"></i>'
            for share, colour in zip(shares, charts.COLOURS, strict=False)
        )
        rows += f"<tr><td>{rank}{''.join(f'<td>{share:.0%}' for share in shares)}<td><div class=bar>{bar}</div>"
    kinds = zip(("compute", "data wait", "communication"), charts.COLOURS, strict=False)
    heading = "".join(f'<th style="color:{colour}">{kind}' for kind, colour in kinds)
    return f"<h2>Where each rank's time goes</h2><table><tr><th>rank{heading}{rows}</table>" if rows else ""
