import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from fairenvs import InputError
from fairenvs.report.elements import Chart, CodeBlock, Collapsible, Finding, Findings, Glossary, Page, Section, Table
from fairenvs.report.figures import primitives
from fairenvs.report.figures.layout import ReportFigure, format_label, render_svg, with_report_style
from fairenvs.report.figures.styles import assign_styles
from fairenvs.report.html.document import write_page

NAMES = ["<script>", "$x^$", "=1+1", "../x", "São Paulo", '"><b a="', r"\$", "_hidden", "東京", "{{ 1 + 1 }}"]


@with_report_style
def draw_labels(names):
    figure = ReportFigure()
    [[axes]] = figure.add_panels(legend=assign_styles(names), note=names[1])
    for row, style in enumerate(assign_styles(names).values()):
        primitives.draw_points(axes, row, (1.0, 0.5, 1.5), style, horizontal=True)
    primitives.label_rows(axes, [format_label(name) for name in names])
    return figure


def extract_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.texts.append(data.strip())


def build_page(name, figure):
    elements = [
        name,
        Findings(name, [Finding(name, name, name)], name),
        Table(name, [name, name], [[name, name]], name),
        Collapsible(name, [Glossary(name, {name: name}), CodeBlock(name), Chart("points", name, name, figure)]),
    ]
    return Page(name, name, [Section(name, elements)], [name], assign_styles([name]), [name])


def test_names_stay_text_in_the_page(tmp_path):
    plain = ParsedPage(write_page(build_page("plain", ReportFigure()), tmp_path).read_text("utf-8"))
    for name in NAMES:
        parsed = ParsedPage(write_page(build_page(name, ReportFigure()), tmp_path).read_text("utf-8"))
        assert parsed.tags == plain.tags
        assert parsed.texts.count(name) == plain.texts.count("plain") > 15


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_a_figure_under_any_rcparams():
    with matplotlib.rc_context({"text.usetex": True, "text.parse_math": False}):
        texts = extract_texts(render_svg(draw_labels([*NAMES, "a\x00\nb"])))
    for name in [*NAMES, r"a\x00\nb"]:
        assert texts.count(name) >= 2


def test_page_embeds_the_figure_files(tmp_path):
    charts = [Chart("points", "", "", draw_labels(names)) for names in (["a", "b"], ["c", "d"])]
    html = write_page(Page("", "", [Section("", charts)]), tmp_path).read_text("utf-8")
    embedded = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', html)]
    assert embedded == [(tmp_path / "figures" / name).read_bytes() for name in ("points.svg", "points-2.svg")]


def test_unwritable_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write the report to .*file"):
        write_page(Page("", "", []), tmp_path / "file")


def test_long_label_keeps_both_ends():
    assert format_label("start" + "x" * 100 + "end", 20) == "startxxxxx…xxxxxxend"
    assert format_label("one two three four five six", 9, max_lines=2) == "one two\nthre… six"


def test_ticks_of_one_axis_have_the_same_suffix():
    [[axes]] = ReportFigure().add_panels()
    axes.set_xlim(-10_000, 5_000)
    assert axes.xaxis.get_major_formatter().format_ticks([-10_000, 0, 5_000]) == ["−10k", "0", "5k"]


def test_band_breaks_where_the_estimate_is_undefined():
    [[axes]] = ReportFigure().add_panels()
    mean = np.array([1, 2, np.nan, 4, 5])
    primitives.draw_curve(axes, range(5), (mean, mean - 1, mean + 1), assign_styles("a")["a"])
    assert [path.get_extents().bounds for path in axes.collections[0].get_paths()] == [(0, 0, 1, 3), (3, 3, 1, 3)]


def test_each_band_has_the_color_of_its_curve():
    [[axes]] = ReportFigure().add_panels()
    styles = assign_styles("abc").values()
    for style, mean in zip(styles, ([1, 2, 3], [np.nan] * 3, [1, np.nan, 3]), strict=True):
        primitives.draw_curve(axes, range(3), np.array([mean] * 3), style)
    first, _, last = (style.color for style in styles)
    assert [matplotlib.colors.to_hex(color) for color in axes.collections[0].get_facecolor()] == [first, last, last]


def test_styles_are_distinct_and_variants_share_a_color():
    agents = ["blind", "egalitarian,learner=pooled", "egalitarian", *(f"mine{n}" for n in range(60))]
    styles = assign_styles(agents, {"egalitarian,learner=pooled": "egalitarian"})
    assert len({(style.color, style.marker) for style in styles.values()}) == len(agents)
    assert len({styles[agent].color for agent in agents[:11]}) == 10
    assert styles["egalitarian,learner=pooled"].color == styles["egalitarian"].color
    assert styles["egalitarian"] == assign_styles(["egalitarian"])["egalitarian"]
