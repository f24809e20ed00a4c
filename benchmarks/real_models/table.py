"""The results, in Markdown."""

import statistics
from collections import Counter
from collections.abc import Iterator

from benchmarks.real_models.trial import TOLERANCES, Trial, Verdict

_COLUMNS = (
    *("model", "target", "exporter", "kind", "result", "error", "stock", "stock's error", "partitions (stock's)"),
    *("compute share", "repairs", "miss / load: first, cached", "note"),
)
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def row(trial: Trial) -> str:
    model, share = trial.model, trial.report.get("compute_share")
    cells = (
        *(model.name, trial.target, model.source.exporter, model.kind),
        *(trial.ours.result, _error(trial.ours), trial.stock.result, _error(trial.stock)),
        f"{trial.ours.partitions or '-'} ({trial.stock.partitions or '-'})",
        "" if share is None else f"{share:.1%}",
        str(len(trial.report["repairs"])) if trial.report else "",
        ", ".join(f"{ratio:.1f}" for ratio in trial.ratios),
        "; ".join(_notes(trial)),
    )
    return f"| {' | '.join(cells)} |"


def details(trial: Trial) -> Iterator[str]:
    if trial.ours.detail:
        yield trial.ours.detail
    if trial.stock.detail:
        yield f"stock: {trial.stock.detail}"
    for repair in trial.report.get("repairs", ()):
        yield f"{repair['operator']} {repair['node']}, {repair['action']}: {repair['error']}"


def totals(name: str, trials: list[Trial]) -> Iterator[str]:
    for target in dict.fromkeys(trial.target for trial in trials):
        own = [trial for trial in trials if trial.target == target]
        yield (
            f"- {name}, {target}: {_counts([trial.ours for trial in own])} "
            f"(stock: {_counts([trial.stock for trial in own])}); "
            f"{sum(trial.extra_partitions > 0 for trial in own)} in more partitions than stock; "
            f"{sum(bool(trial.fault) for trial in own)} missing the goal"
        )
    if ratios := [trial.ratios for trial in trials if trial.ratios]:
        first, cached = map(statistics.median, zip(*ratios, strict=True))
        yield f"- {name}, median default miss over `verify=load`: {first:.1f} first, {cached:.1f} with verdicts cached"


def _notes(trial: Trial) -> Iterator[str]:
    if trial.fault:
        yield f"**{trial.fault}**"
    elif trial.extra_partitions and trial.stock.result == "right":
        yield "cut by repairs that these inputs do not need"
    if trial.model.noisy_speech:
        yield "by its spectrogram"
    if trial.limit != TOLERANCES[trial.target]:
        yield f"its own noise allows {trial.limit:.2g}"
    if trial.report and (verified := trial.report["proof"]["verified"]) != "outputs":
        yield f"verified: {verified}"


def _error(verdict: Verdict) -> str:
    return "" if verdict.error is None else f"{verdict.error:.2g}"


def _counts(verdicts: list[Verdict]) -> str:
    counts = Counter(right=0, wrong=0, refused=0)
    counts.update(verdict.result for verdict in verdicts)
    return ", ".join(f"{count} {result}" for result, count in counts.items())
