"""One bar chart of CPU per reply. Each group of bars has its own scale."""

from .servers import OURS

_LEFT, _WIDTH, _ROW = 130, 480, 22


def draw(results: dict[str, dict[str, dict[str, float]]]) -> str:
    parts, y = ['<text x="16" y="28" font-size="16">CPU per reply (less is better)</text>'], 36
    for title, contenders in results.items():
        y += _ROW + 8
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
        longest = max(figures["cpu"] for figures in contenders.values())
        for name, figures in contenders.items():
            y += _ROW
            width = figures["cpu"] / longest * _WIDTH
            colour = "#0f766e" if name == OURS else "#a8b0bb"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y}">{figures["cpu"]:.1f} ms</text>',
            ]
    size = f'width="{_LEFT + _WIDTH + 80}" height="{y + 20}"'
    font = 'font-family="sans-serif" font-size="13"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
