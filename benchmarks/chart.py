"""Draws the main table as an SVG: a panel of bars for each workload."""

from html import escape

from harness import show

ROW, LABELS, BARS, PANEL = 17, 115, 225, 420


def draw(results, highlight, leave_out):
    height = ROW * (max(map(len, results.values())) + 2)
    shapes = []
    for number, (workload, found) in enumerate(results.items()):
        left, top = 16 + PANEL * (number % 2), 26 + height * (number // 2)
        bars = sorted((figures["seconds"], name) for name, figures in found.items() if name != leave_out)
        shapes.append(f'<text x="{left}" y="{top}" font-weight="600">{escape(workload)}</text>')
        for row, (seconds, name) in enumerate(bars, 1):
            y, width = top + ROW * row + 4, max(1, BARS * seconds / bars[-1][0])
            colour = "#1a6fb5" if name == highlight else "#b4bcc4"
            shapes += [
                f'<text x="{left}" y="{y}">{escape(name)}</text>',
                f'<rect x="{left + LABELS}" y="{y - 10}" width="{width:.1f}" height="12" fill="{colour}"/>',
                f'<text x="{left + LABELS + width + 5:.1f}" y="{y}">{show(seconds)}</text>',
            ]
    size = f'width="{2 * PANEL + 16}" height="{height * ((len(results) + 1) // 2) + 10}"'
    font = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
