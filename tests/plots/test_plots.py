import dataclasses
import io
import subprocess
import sys
from html import escape
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.text import Text

import jaxhllm as hllm
from jaxhllm import plots
from jaxhllm.data.variables import Variables
from jaxhllm.factors.tensors import pack_tables
from jaxhllm.model.report import Selection
from jaxhllm.plots.canvas import SIGN_COLOURS
from jaxhllm.plots.placement import route
from tests.io.test_storage import REPORT

matplotlib.use("agg")

AWKWARD = ("$a_1$", "<b>x</b>", "_x", "=1+1", "a:b", "$^$")
SIGNS = np.array([[1.0, -1.0], [-1.0, 1.0]])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def model_of(names, tables, levels=None, **report):
    variables = Variables(tuple(names), levels or ((0, 1),) * len(names))
    even = {name: np.full(size, 1 / size) for name, size in zip(names, variables.sizes, strict=True)}
    variables = dataclasses.replace(variables, frequencies=even)
    return hllm.Model(variables, pack_tables(tables), dataclasses.replace(REPORT, **report))


def random_model(columns, scale=1.0, lam=0.05):
    """Names of uneven length, a crowded core of pairs, some triples, and a few isolated columns."""
    rng = np.random.default_rng(columns)
    names = [f"{'question'[: rng.integers(1, 9)]}{column}" for column in range(columns)]
    weights = 1 / np.arange(2, columns)
    scopes = [
        rng.choice(columns - 2, order, replace=False, p=weights / weights.sum()).tolist()
        for order in [2] * (4 * columns) + [3] * (columns // 2)
    ]
    return model_of(names, [(scope, scale * rng.normal(size=[2] * len(scope))) for scope in scopes], lam=lam)


def frequency_table(model):
    return pd.DataFrame({"term": model.terms, "frequency": np.linspace(0, 1, len(model.terms))})


def assert_legible(ax, texts):
    """As rendered, no two texts touch, and all are on the figure."""
    ax.figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in texts]
    assert boxes
    assert not [(one, other) for one, other in combinations(boxes, 2) if one.overlaps(other)]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def rendered_texts(ax):
    stream = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(stream, format="svg")
    return [node.text for node in ElementTree.fromstring(stream.getvalue()).findall(".//{*}text")]


@pytest.mark.parametrize("columns", [5, 11, 30, 100])
@pytest.mark.parametrize("own_axes", [False, True])
def test_no_names_overlap_in_a_graph(columns, own_axes):
    model, given = random_model(columns), pyplot.subplots()[1] if own_axes else None
    ax = plots.graph(model, ax=given)
    assert ax is given or not own_axes
    assert set(model.variables.names) <= {text.get_text() for text in ax.texts}
    assert_legible(ax, [*ax.texts, *ax.get_legend().texts])
    assert own_axes or min(text.get_fontsize() for text in ax.texts) >= 8


def test_lines_join_the_right_nodes_and_width_is_strength():
    xor = (-1.0) ** np.indices((2, 2, 2)).sum(axis=0)
    model = model_of("abcde", [((0, 3), 2 * SIGNS), ((2, 3), SIGNS), ((0, 1, 2), xor)])
    ax, strengths = plots.graph(model), model.strengths
    lines, squares = ax.collections
    (square,) = squares.get_offsets()
    nodes = {text.get_text(): text.get_position() for text in ax.texts} | {"#": square}
    widths = {
        "".join(
            sorted(name for name, at in nodes.items() for end in line[[0, -1]] if np.allclose(at, end))
        ): width
        for line, width in zip(lines.get_segments(), lines.get_linewidths(), strict=True)
    }
    assert set(widths) == {"ad", "cd", "ab", "ac", "bc", "#a", "#b", "#c"}
    for line, term in [("cd", ("c", "d")), ("#b", ("a", "b", "c"))]:
        assert widths[line] / widths["ad"] == pytest.approx(strengths[term] / strengths["a", "d"])
    assert 0 < widths["ab"] < widths["cd"]


def test_a_line_bends_round_a_node_in_its_way():
    points, boxes = np.array([[0.0, 0], [200, 0], [100, 0], [100, 90]]), np.full((4, 2), 20.0)
    line = route(0, 1, points, boxes)
    np.testing.assert_allclose(line[[0, -1]], points[:2])
    assert not (abs(line - points[2]) < 10).all(axis=1).any()


def test_a_graph_says_what_it_leaves_out():
    model = model_of("abcd", [((0, 1), SIGNS), ((2, 3), 2 * SIGNS)])
    ax = plots.graph(model, max_pairs=1)
    assert "The strongest 1 of 2 pairs" in rendered_texts(ax)
    assert [text.get_text() for text in ax.texts if text.get_color() == "black"] == ["c", "d"]
    assert [text.get_text() for text in plots.graph(model, columns=["b", "a"]).texts] == ["a", "b"]
    assert any("1000 columns" in text for text in rendered_texts(plots.graph(model_of(range(1000), []))))
    with pytest.raises(ValueError, match="no column 'z'"):
        plots.graph(model, columns=["z"])


@pytest.mark.parametrize("columns", [1, 2, 60])
def test_models_without_terms_can_be_drawn(columns):
    model = model_of([f"a rather long name for column {column}" for column in range(columns)], [])
    ax = plots.graph(model)
    assert len(ax.texts) == columns + 1
    assert_legible(ax, ax.texts)
    assert "strength" in rendered_texts(plots.path([model]))
    assert not plots.frequencies(frequency_table(model)).patches


def test_many_separate_pairs_are_spread_out():
    ax = plots.graph(model_of(range(40), [((column, column + 1), SIGNS) for column in range(0, 40, 2)]))
    assert_legible(ax, ax.texts)


def test_a_graph_is_the_same_every_time():
    one, other = (plots.graph(random_model(30)).figure.canvas.print_to_buffer() for _ in range(2))
    assert one == other


def test_a_path_shows_each_terms_strength():
    models = [
        model_of("abc", [((0, 1), SIGNS)], lam=0.1),
        model_of("abc", [((0, 1), 3 * SIGNS), ((1, 2), SIGNS)], lam=0.0),
        model_of("abc", [], lam=0.2),
    ]
    ax = plots.path(hllm.Path(tuple(models)))
    first, (strong, weak) = models[0].strengths["a", "b"], models[1].strengths.values()
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[0.2, 0], [0.1, first], [0, strong]],
        [[0.2, 0], [0.1, 0], [0, weak]],
    ]
    assert {text.get_text(): text.xy for text in ax.texts} == {"a : b": (0, strong), "b : c": (0, weak)}
    assert_legible(ax, ax.texts)
    with pytest.raises(ValueError, match="fit_path"):
        plots.path(models[0])


@pytest.mark.parametrize("columns", [11, 100])
def test_paths_and_frequencies_stay_legible(columns):
    models = [random_model(columns, scale, lam=0.1 / scale) for scale in (1, 2)]
    ax = plots.path(models)
    assert len(ax.lines) + len(ax.collections[0].get_segments()) == len(models[0].terms)
    assert any(text.get_text().count(":") == 2 for text in ax.texts)
    assert_legible(ax, ax.texts)
    for given in (None, pyplot.subplots(layout="constrained")[1]):
        ax = plots.frequencies(frequency_table(models[0]), ax=given)
        assert len(ax.patches) == len(models[0].terms)
        assert_legible(ax, ax.get_yticklabels())


@pytest.mark.parametrize(("lam", "marked"), [(0.2, 0.2), (0.0, 0.1)])
def test_selection_shows_the_scores_their_errors_and_the_choice(lam, marked):
    tried = Selection(
        method="cv", lams=(0.2, 0.1, 0.05), scores=(3.0, 2.0, np.inf), errors=(0.5, 0.0, np.nan)
    )
    ax = plots.selection(model_of("a", [], lam=lam, selection=tried))
    assert ax.lines[0].get_xydata().tolist() == [[0.2, 3], [0.1, 2]]
    assert ax.collections[0].get_segments()[0].tolist() == [[0.2, 2.5], [0.2, 3.5]]
    assert ax.lines[-1].get_xdata() == [marked, marked]
    with pytest.raises(ValueError, match="without lam"):
        plots.selection(model_of("a", [], selection=None))


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_every_cell_of_a_term_lies_at_its_labels(order):
    rng, sizes, names = np.random.default_rng(order), (3, 2, 4, 2, 2)[:order], "abcde"[:order]
    table = rng.normal(size=sizes)
    model = model_of(names, [(range(order), table)], tuple(tuple(range(size)) for size in sizes))
    for axis in range(order):
        table = table - table.mean(axis=axis, keepdims=True)
    ax = plots.term(model, tuple(names[::-1]))
    assert_legible(ax, [*ax.texts, *ax.get_yticklabels(), *(ax.get_xticklabels() if order > 1 else [])])

    def nearest(labels, place, axis):
        return min(labels, key=lambda label: abs(label.get_position()[axis] - place)).get_text()

    grid = ax.images[0].get_array()
    assert grid.count() == table.size
    for row, column in np.argwhere(~np.ma.getmaskarray(grid)):
        lines = [
            f"{ax.get_ylabel()} = {nearest(ax.get_yticklabels(), row, 1)}",
            f"{ax.get_xlabel()} = {nearest(ax.get_xticklabels(), column, 0)}",
        ]
        for axis, blocks in enumerate(ax.child_axes):
            labels = (blocks.xaxis, blocks.yaxis)[axis].get_ticklabels()
            lines += nearest(labels, (column, row)[axis], axis).split("\n")
        state = dict(line.split(" = ") for line in lines)
        assert grid[row, column] == pytest.approx(table[tuple(int(state[name]) for name in names)])


def test_a_term_has_the_colours_that_signs_have_in_a_graph():
    image = plots.term(model_of("ab", [((0, 1), SIGNS)]), ("a", "b")).images[0]
    assert [to_hex(colour) for colour in image.to_rgba(image.get_array())[0]] == [
        SIGN_COLOURS[1],
        SIGN_COLOURS[-1],
    ]


def test_a_term_with_many_levels_stays_legible():
    levels = tuple(tuple(f"country number {level}" for level in range(size)) for size in (120, 41))
    ax = plots.term(model_of("ab", [((0, 1), np.eye(120, 41))], levels), ("a", "b"))
    assert len(ax.get_xticklabels()) == 41
    assert_legible(ax, [*ax.get_xticklabels(), *ax.get_yticklabels()])


@pytest.mark.parametrize("term", [("a", "c"), ("a", "a"), (), ("a", "z")])
def test_a_term_that_the_model_lacks_is_refused(term):
    with pytest.raises(ValueError, match=r"model\.terms|no column 'z'|none twice"):
        plots.term(model_of("abc", [((0, 1), SIGNS)]), term)


def test_frequencies_are_ranked():
    table = pd.DataFrame({"term": [("a", "b"), ("a", "b", "c"), ("b", "c")], "frequency": [0.5, 0.25, 1.0]})
    ax = plots.frequencies(table)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b : c", "a : b", "a : b : c"]
    assert [bar.get_width() for bar in ax.patches] == [1, 0.5, 0.25]
    for bad, message in [
        (table.drop(columns="term"), "columns 'term' and 'frequency'"),
        (table.assign(frequency=200), "between 0 and 1"),
        (table.assign(term="a:b"), "tuple"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.frequencies(bad)


def test_names_and_levels_stay_text():
    levels = (("$x$", "$^$"),) * 6
    pairs = model_of(AWKWARD, [((0, 1), SIGNS), ((2, 3), SIGNS), ((4, 5), SIGNS)], levels)
    labels = {"$a_1$ : <b>x</b>", "_x : =1+1", "'a:b' : $^$"}
    assert set(AWKWARD) <= set(rendered_texts(plots.graph(pairs)))
    assert labels <= set(rendered_texts(plots.path([pairs])))
    assert labels <= set(rendered_texts(plots.frequencies(frequency_table(pairs))))
    assert all(escape(label) in pairs._repr_html_() and label in repr(pairs) for label in labels)
    assert "<b>" not in pairs._repr_html_()

    whole = model_of(AWKWARD, [((0, 1, 2, 5), np.ones((2, 2, 2, 2)))], levels)
    texts = rendered_texts(plots.term(whole, ("$a_1$", "$^$", "_x", "<b>x</b>")))
    assert {"$a_1$", "$^$", "$x$", "_x = $x$", "<b>x</b> = $^$"} <= set(texts)


def test_importing_loads_no_plotting_library():
    code = "import sys, jaxhllm.plots; sys.exit(bool({'matplotlib', 'networkx', 'scipy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_without_matplotlib_the_message_names_the_extra(monkeypatch):
    model = model_of("ab", [((0, 1), SIGNS)])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        for draw, *arguments in [
            (plots.graph, model),
            (plots.path, [model]),
            (plots.selection, model),
            (plots.term, model, ("a", "b")),
            (plots.frequencies, frequency_table(model)),
        ]:
            with pytest.raises(ImportError, match="pip install matplotlib"):
                draw(*arguments)


def test_a_model_shows_how_it_was_fitted():
    plain = model_of("ab", [((0, 1), SIGNS)], selection=None)
    assert len(repr(plain).splitlines()) == 5
    model = model_of(
        "ab", [], incomplete=1200.0, missing="drop", deviance=3.5, df=2, p_value=0.1738, maximum_exists=False
    )
    for line in [
        "lam chosen from 2 values by cross-validation",
        "1,200 observations with missing cells were dropped",
        "deviance 3.5000 on 2 degrees of freedom, p = 0.174",
        "The likelihood has no maximum",
    ]:
        assert line in repr(model)
        assert line in model._repr_html_()
