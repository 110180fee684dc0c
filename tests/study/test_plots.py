import io

import numpy as np
import pytest
import xarray
from matplotlib.figure import Figure
from matplotlib.text import Text

import simplicity_jax as sj

HEADS = [f"block_{layer}/head_{head}" for layer in range(2) for head in range(12)]


def table(steps, parts, data=("web",)):
    axes, rng = ("step", "part", "data"), np.random.default_rng(0)
    llc = rng.random((len(steps), len(parts), len(data)))
    cells = {"llc": llc, "stderr": llc / 9, "ok": llc > 0.1, "regime": np.zeros(llc.shape, int)}
    chi = rng.standard_normal((*llc.shape, 2, 3))
    tokens = {"susceptibility": chi, "susceptibility_stderr": 0 * chi + 0.5}
    variables = {name: (axes, x) for name, x in cells.items()}
    variables |= {name: ((*axes, "probe", "position"), x) for name, x in tokens.items()}
    return xarray.Dataset(variables, dict(zip(axes, (steps, parts, list(data)), strict=True)))


def drawn(found, *names):
    return sj.plot.along_training(found, *names, ax=Figure().add_subplot())


def test_every_curve_is_drawn_and_can_be_told_from_the_others():
    found = table([3, 1, 2], ["all", *HEADS], ["web", "code"])
    curves = {}
    for panel in drawn(found).figure.axes:
        lines = [line for line in panel.lines if line.get_linestyle() == "-"]
        assert len({line.get_color() for line in lines}) == len(lines)
        curves |= {(panel.get_title(), line.get_label()): line.get_ydata() for line in lines}
    assert len(curves) == 50
    expected = found.llc.sel(part="block_1/head_11", data="code", step=[1, 2, 3])
    np.testing.assert_array_equal(curves["block_1 on code", "head_11"], expected)
    assert len(drawn(found.sel(data="web"), HEADS[:2]).figure.axes) == 1
    with pytest.raises(ValueError, match="no part 'head_99'"):
        drawn(found, "head_99")


@pytest.mark.parametrize(
    ("steps", "scale"),
    [
        ([100, 200, 400, 800, 1600], "log"),
        ([0, 1, 2, 4, 512, 1000, 20_000, 143_000], "symlog"),
        ([0, 1000, 2000, 3000], "linear"),
        (list(range(1, 500)), "linear"),
        ([100, 200], "linear"),
    ],
)
def test_the_step_axis_follows_the_spacing(steps, scale):
    assert drawn(table(steps, ["all"])).get_xscale() == scale


def test_the_labels_of_a_short_logarithmic_axis_stay_apart():
    ax = drawn(table([50, 200, 800], ["all"]))
    ax.figure.set_size_inches(4, 3)
    ax.figure.draw_without_rendering()
    boxes = [x.get_window_extent() for x in ax.get_xticklabels(which="both") if x.get_text()]
    assert len(boxes) > 2 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_names_stay_text():
    found = table([r"$\frac$", "b"], ["_a", r"$\bad$"], [r"$\x$", "c"])
    found = found.assign_coords(token=(("probe", "position"), [[r"$\y$", "\n", "z"]] * 2))
    ax = drawn(found)
    assert len([x for x in ax.get_legend().get_texts() if x.get_text() != "not ok"]) == 2
    ax.figure.savefig(io.BytesIO())
    sj.plot.susceptibilities(found, ax=Figure().add_subplot()).figure.savefig(io.BytesIO())


def test_the_map_has_a_row_for_each_part_and_pales_what_is_noise():
    found = table([1, 2], ["all", "a", "b"])
    (image,) = sj.plot.susceptibilities(found, step=1, ax=Figure().add_subplot()).images
    values = found.susceptibility[0, 1:, 0].values.reshape(2, 6)
    np.testing.assert_array_equal(image.get_array(), values)
    np.testing.assert_array_equal(image.get_alpha() == 1, abs(values) > 1)
    with pytest.raises(ValueError, match="study with probes"):
        sj.plot.susceptibilities(found.drop_vars("susceptibility"))


SETTING = {"localization": 10.0, "relative": 1, "nbeta": 62.57, "baseline": "mode"}


def texts(ax):
    return " ".join(x.get_text() for x in ax.figure.findobj(Text))


def test_bars_and_maps_take_a_study_or_a_selection_and_state_its_setting():
    found = table([1, 2], ["all", *HEADS]).assign_attrs(SETTING)
    ax = sj.plot.by_layer(found.sel(step=2, data="web"), ax=Figure().add_subplot())
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], found.llc[1, :, 0])
    maps = sj.plot.by_head(found, ax=Figure().add_subplot())
    shown = {x.get_title(): x.images[0].get_array() for x in maps.figure.axes if x.images}
    np.testing.assert_array_equal(shown["step 2"], found.llc[1, 1:, 0].values.reshape(2, 12))
    assert len(shown) == 2 and f"all: {found.llc[1, 0, 0]:.4g}" in texts(maps)
    tokens = sj.plot.susceptibilities(found, ax=Figure().add_subplot())
    for each in (ax, maps, tokens, drawn(found)):
        assert "gamma = relative(10), nbeta = 62.57" in texts(each)
    with pytest.raises(TypeError, match="all its variables"):
        sj.plot.by_layer(found.llc)


def test_selections_are_compared_cell_by_cell():
    found = table([1, 2], ["all", "a"]).assign_attrs(SETTING)
    early, late = found.sel(step=1), found.sel(step=[2])
    change = sj.compare(early, late)
    np.testing.assert_allclose(change.difference, found.llc.diff("step").squeeze(), rtol=1e-5)
    np.testing.assert_allclose(change.stderr, np.hypot(*found.stderr[..., 0]), rtol=1e-5)
    assert change.ok.sel(part="a") == found.ok.sel(part="a").all()
    assert sj.compare([early, early], [late, late]).difference.dims == ("part",)
    with pytest.warns(RuntimeWarning, match="differ in nbeta"):
        assert not sj.compare(early, late.assign_attrs(nbeta=630.0)).ok.any()
    with pytest.raises(ValueError, match="Select the same"):
        sj.compare(found, table([1, 3], ["all", "a"]))
