"""The HTML report: `sections` says what is on it, `markup` escapes and lays out, and page.js draws charts."""

from mrtree.views.report.sections import is_report, page

__all__ = ["is_report", "page"]
