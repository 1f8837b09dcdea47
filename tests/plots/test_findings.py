"""Signs, shared layouts, forests, mosaics and the page that holds them."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from scipy.stats.contingency import expected_freq

import jaxhllm as hllm
from jaxhllm import plots
from jaxhllm.plots.canvas import SIGN_COLOURS
from tests.plots.test_plots import SIGNS, assert_legible, close_figures, model_of, random_model  # noqa: F401

COUNTS = np.array([[60, 10, 30], [5, 45, 0]])
CELLS = pd.MultiIndex.from_product([["f", "m"], list("xyz")], names=["sex", "job"]).to_frame(index=False)


def places(ax):
    return {text.get_text(): text.get_position() for text in ax.texts if text.get_bbox_patch()}


def test_signs_have_their_own_colours_and_say_which_label_they_mean():
    levels = ((0, 1), (0, 1), ("left", "right"), tuple("xyz"))
    tables = [([0, 1], 3 * SIGNS), ([1, 2], -2 * SIGNS), ([0, 3], np.array([[1.0, -1, 0], [-1, 1, 0]]))]
    ax = plots.graph(model_of("abcd", tables, levels))
    lines = ax.collections[0]
    assert [to_hex(colour) for colour in lines.get_colors()] == [SIGN_COLOURS[sign] for sign in (0, -1, 1)]
    assert [dashes is not None for _, dashes in lines.get_linestyles()] == [False, True, False]
    assert set(places(ax)) == {*"abcd", "+ right"}
    assert_legible(ax, ax.texts)


def test_groups_share_their_places_and_their_scale():
    first = model_of("abcd", [([0, 1], SIGNS), ([1, 2], SIGNS / 2)])
    second = model_of("dcba", [([0, 3], SIGNS / 2)])
    left, right = plots.groups({"$1$": first, "two": second})
    for name in "abcd":
        assert places(left)[name] == pytest.approx(places(right)[name])
    assert right.collections[0].get_linewidths()[0] == pytest.approx(
        min(left.collections[0].get_linewidths())
    )
    with pytest.raises(ValueError, match="no place for 'd'"):
        plots.graph(second, layout=plots.layout(first))


def test_a_layout_of_ones_own_is_kept():
    found = places(
        plots.graph(model_of("abc", [([0, 1], SIGNS)]), layout={"a": (0, 0), "b": (50, 9), "c": (100, 0)})
    )
    assert found["b"][0] == pytest.approx((found["a"][0] + found["c"][0]) / 2)
    assert found["a"][1] == found["c"][1] < found["b"][1]


def test_many_groups_stay_legible():
    for ax in plots.groups({scale: random_model(30, scale) for scale in (1, 2, 3, 4)}):
        assert_legible(ax, [ax.title, *ax.texts])


def test_a_forest_draws_each_interval_and_survives_endless_ones():
    columns = ["term", "odds_ratio", "odds_ratio_lower", "odds_ratio_upper"]
    rows = [
        [("a", "b"), 3, 2, 5],
        [("a", "$^$"), 0.5, 0.2, 1.1],
        [("b", "c"), 2, 0, np.inf],
        [("c", "d"), *[np.nan] * 3],
    ]
    ax = plots.forest(pd.DataFrame(rows, columns=columns))
    bars = [line for line in ax.lines if line.get_linewidth() > 1.5]
    assert [to_hex(bar.get_color()) for bar in bars] == [SIGN_COLOURS[1], SIGN_COLOURS[0], SIGN_COLOURS[0]]
    assert np.array([bar.get_xdata() for bar in bars]) == pytest.approx(
        np.array([[2, 5], [0.2, 1.1], ax.get_xlim()])
    )
    assert ax.get_xlabel() == "odds ratio (3 of 4 effects)"
    assert_legible(ax, [text for text in ax.texts if text.get_text()])
    with pytest.raises(ValueError, match="intervals"):
        plots.forest(random_model(5))


def test_a_mosaics_areas_are_counts_and_its_shades_residuals():
    tiles = plots.mosaic(CELLS, counts=COUNTS.ravel()).collections[0]
    areas = np.array([path.get_extents().size.prod() for path in tiles.get_paths()])
    assert areas / areas.sum() == pytest.approx(COUNTS.ravel() / COUNTS.sum(), abs=1e-9)
    residuals = ((COUNTS - expected_freq(COUNTS)) / np.sqrt(expected_freq(COUNTS))).ravel()
    shades = np.array([to_hex(colour) for colour in tiles.get_facecolors()])
    assert (shades == SIGN_COLOURS[1]).tolist() == (residuals > 4).tolist()
    assert (shades == SIGN_COLOURS[-1]).tolist() == (residuals < -4).tolist()


def test_copies_within_clusters_shade_no_tile():
    rows = CELLS.loc[CELLS.index.repeat([9, 6, 5, 5, 8, 7])].assign(person=range(40))
    rows = rows.loc[rows.index.unique().repeat(50)]
    for design, shades in [({"ignore": "person"}, 3), ({"clusters": "person"}, 1)]:
        tiles = plots.mosaic(rows, **design).collections[0]
        assert min(len(np.unique(tiles.get_facecolors(), axis=0)), 3) == shades


def test_a_mosaic_merges_numbers_and_rare_labels_and_counts_gaps():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=900), "label": random.integers(30, size=900).astype(str)})
    ax = plots.mosaic(table.assign(x=table["x"].mask(table.index < 90)))
    assert len(ax.collections[0].get_paths()) == 4 * 12
    assert "10.0% of rows" in ax.get_legend().get_title().get_text()
    assert_legible(
        ax, [text for side in ax.child_axes for text in side.get_xticklabels() + side.get_yticklabels()]
    )


def test_gaps_that_depend_on_another_cell_shade_no_tile_of_the_right_model():
    model, random = model_of("abc", [([0, 1], SIGNS), ([1, 2], SIGNS)]), np.random.default_rng(0)
    table = model.sample(4000, seed=0)
    table["b"] = table["b"].mask((table["c"] == table["c"][0]) & (random.random(4000) < 0.7))
    cells = table.value_counts(dropna=False).reset_index()
    for rows, counts, shaded in [(table, None, False), (cells, "count", False), (table.dropna(), None, True)]:
        tiles = plots.mosaic(rows, ["a", "b"], model=model, counts=counts).collections[0]
        assert (len(np.unique(tiles.get_facecolors(), axis=0)) > 1) == shaded


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_a_report_is_whole_and_users_text_stays_text(tmp_path):
    name, label, title = '"><script>a</script>', "<u>$x$ & --></u>", "</title><u>"
    table = pd.DataFrame({name: [label, label, "no", "no"], "b": [0, 1, 0, 1], "n": [40, 10, 10, 40]})
    plots.report(hllm.fit_terms(table, [(name, "b")], counts="n"), table, tmp_path / "page", title=title)
    page = Page((tmp_path / "page").read_text("utf-8"))
    assert all(text in page.text for text in (name, label, title, "16 times"))
    assert not {"script", "u", "link"} & {tag for tag, _ in page.tags}
    pictures = [
        attrs["src"].removeprefix("data:image/svg+xml;base64,") for tag, attrs in page.tags if tag == "img"
    ]
    assert len(pictures) == 3
    assert label in ElementTree.fromstring(b64decode(pictures[-1])).itertext()
