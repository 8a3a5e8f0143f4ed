"""The parts of a report's HTML. Every function that takes text escapes it, so users' text stays text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

_STYLE = """
:root{color-scheme:light dark;--ink:#1d2330;--soft:#667085;--line:#e3e6ec;--card:#fff;--page:#f6f7f9}
@media(prefers-color-scheme:dark){:root{--ink:#e6e9ef;--soft:#98a2b3;--line:#303643;--card:#1b1f27;--page:#12151b}}
body{font:14px/1.45 system-ui,sans-serif;color:var(--ink);background:var(--page);max-width:1120px;margin:auto;
padding:20px}
h1{font-size:22px;margin:0;overflow-wrap:anywhere}h2{font-size:16px;margin:22px 0 8px}
p{color:var(--soft);margin:2px 0 14px}a{color:inherit}summary{cursor:pointer;font-weight:600;margin:22px 0 8px}
figure,pre,.tile,.table{background:var(--card);border:1px solid var(--line);border-radius:8px;margin:0;
padding:10px 14px}
pre,.table{overflow-x:auto}pre{font-size:12px}pre.wrap{white-space:pre-wrap;overflow-wrap:anywhere}
.tiles,.charts{display:grid;gap:10px;margin-bottom:10px}
.tiles{grid-template-columns:repeat(auto-fit,minmax(120px,1fr))}
.charts{grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr))}
.tile{color:var(--soft);overflow-wrap:anywhere}.tile b{display:block;font-size:19px;color:var(--ink)}
table{border-collapse:collapse;width:100%}th{color:var(--soft);font-weight:500}
th,td{text-align:left;padding:5px 14px 5px 0;vertical-align:top}tr+tr{border-top:1px solid var(--line)}
td.number{font-variant-numeric:tabular-nums;white-space:nowrap}td small{display:block;white-space:pre-wrap}
.failed,td small{color:#d0475b}.finished{color:#2f9e6b}.interrupted{color:#c98a14}
.key{overflow-wrap:anywhere}figcaption .key{color:var(--soft)}figcaption{display:flex;flex-wrap:wrap;gap:0 14px}
td:nth-child(2){min-width:150px}td summary{margin:0;font-weight:400;color:#d0475b}
.sample{margin-bottom:10px}.sample span{display:block;color:var(--soft);border-bottom:1px solid var(--line);
margin-bottom:6px;padding-bottom:6px}
.key i{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:6px}
figure>svg{display:block;width:100%;margin-top:6px}polyline{fill:none;stroke-width:1.7;stroke-linejoin:round}
polyline:hover{stroke-width:3.5}.grid{stroke:var(--line)}text{font-size:11px}.tick{fill:var(--soft)}
.inside{fill:#fff;pointer-events:none}path.best{stroke:var(--soft);stroke-dasharray:4 3}
.key i.best{width:0;border-left:1px dashed var(--soft);border-radius:0}
.wide{overflow-x:auto}.wide>svg{min-width:900px}
@media(max-width:480px){body{padding:12px}figure:not(.wide) text{font-size:15px}}
"""


def page(title: str, body: Iterable[str]) -> str:
    """A whole document around these pieces of HTML. Its policy forbids scripts and outside resources."""
    content = "\n".join(body)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)} · colo</title><style>{_STYLE}</style></head><body>\n"
        f"{content}\n</body></html>\n"
    )


def chart_grid(charts: Iterable[str]) -> str:
    """These pieces of HTML side by side, as many in a row as fit."""
    return f'<div class="charts">{"".join(charts)}</div>'


def tiles(values: dict[str, str]) -> str:
    """A row of boxes, each with a title and its value in large type."""
    boxes = ""
    for title, value in values.items():
        boxes += f'<div class="tile">{escape(title)}<b>{escape(value)}</b></div>'
    return f'<div class="tiles">{boxes}</div>'


def status_label(status: str) -> str:
    """A run's status, in its colour if it has one."""
    css_class = status if status in ("finished", "failed", "interrupted") else ""
    return f'<span class="{css_class}">{escape(status)}</span>'


def preformatted(text: str, *, wrap: bool = False) -> str:
    css_class = "wrap" if wrap else ""
    return f'<pre class="{css_class}">{escape(text)}</pre>'
