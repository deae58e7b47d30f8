"""The display of a study."""

from tlloc.core.errors import format_name_list
from tlloc.results.formatting import format_count
from tlloc.results.rendering import Summary, summarize
from tlloc.study.result import Study


@summarize.register
def _summarize_study(study: Study) -> Summary:
    headlines = study.conclusions or {finding.name: finding.sentence for finding in study.findings if finding.headline}
    facts = list(headlines.items())
    facts.append(
        ("also", format_name_list([finding.name for finding in study.findings if finding.name not in headlines]))
    )
    warnings = [f"{format_count(len(study.failures), 'part')} failed: see .failures."] if study.failures else []
    return Summary(
        f"Study of {format_name_list(study.models)} on {format_name_list(study.benchmarks)}", facts, warnings=warnings
    )
