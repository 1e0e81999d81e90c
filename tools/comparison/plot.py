"""A benchmark's results as an SVG bar chart: the share of the peak, and beside it the memory."""

from html import escape

from comparison.results import Results, Row, heats

COLOURS = {"lockstep": "#1f6fb2", "pytorch": "#8c939b", "deepspeed": "#bcc2c9", "transformers": "#8c939b"}
WIDTH, LINE = 740, 16
SPEED_LEFT, SPEED_WIDTH = 170, 300
MEMORY_LEFT, MEMORY_WIDTH = 500, 160


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y - 10:.0f}" width="{length:.1f}" height="12" fill="{colour}"/>'


def svg(results: Results, rows: list[Row]) -> str:
    bold = 'font-weight="bold"'
    y = LINE + 4
    parts = [
        text(SPEED_LEFT, y, f"Share of the {results.peak / 1e9:.0f} GFLOP/s peak", bold),
        text(MEMORY_LEFT, y, "Peak memory per rank", bold),
    ]
    for heat in heats(rows):
        y += LINE + 8
        trial = heat[0].trial
        parts.append(
            text(8, y, f"{trial.name}, ranks \N{MULTIPLICATION SIGN} threads = {trial.layout}", bold)
        )
        most_bytes = max(row.peak_bytes for row in heat)
        for row in heat:
            y += LINE
            colour = COLOURS[row.trial.contender.program]
            share = results.share_of_peak(row)
            speed, memory = SPEED_WIDTH * share, MEMORY_WIDTH * row.peak_bytes / most_bytes
            parts += [
                text(SPEED_LEFT - 6, y, row.trial.contender.name, 'text-anchor="end"'),
                bar(SPEED_LEFT, y, SPEED_WIDTH, "#f1f3f5"),
                bar(SPEED_LEFT, y, speed, colour),
                text(SPEED_LEFT + speed + 4, y, f"{share:.0%}"),
                bar(MEMORY_LEFT, y, memory, colour),
                text(MEMORY_LEFT + memory + 4, y, f"{row.peak_bytes / 2**20:,.0f} MiB"),
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
        'font-family="sans-serif" font-size="11" fill="#222">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
