import re

import numpy as np
import pytest
from first_stage import cross_fit
from scipy import stats
from sklearn import model_selection as ms

import orthoreg
from orthoreg import DataError, OrthoregError
from orthoreg.crossfit.folds import random_subfolds
from orthoreg.learners.layout import Layout
from orthoreg.learners.shuffle import derive, permute


def labels(design, **options):
    return cross_fit(design, learner="ols", **options).repeats[0].labels


def test_seeded_folds_never_move():
    assert derive(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert random_subfolds(5, 0, 0, np.arange(12), [12]).tolist() == [
        4,
        1,
        2,
        4,
        0,
        3,
        3,
        1,
        2,
        0,
        0,
        1,
    ]
    far = np.array([0, 1, 2**31, 10**10 - 1])
    assert permute(far, 10**10, derive(7, 1)).tolist() == [
        5909578712,
        2679559573,
        4190825967,
        9148331052,
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 10, 17, 100, 1001])
def test_permutation_is_one_to_one(count):
    assert sorted(permute(np.arange(count), count, derive(3))) == list(range(count))


@pytest.mark.parametrize("lag", [1, 2, 5, 100, 200])
def test_folds_of_rows_a_fixed_distance_apart_are_independent(lag):
    subfolds = random_subfolds(5, 0, 0, np.arange(10_000), [10_000])
    pairs = np.bincount(5 * subfolds[lag:] + subfolds[:-lag]).reshape(5, 5)
    assert stats.chi2_contingency(pairs).pvalue > 1e-3


def test_a_partition_computes_its_own_labels(build, data):
    own = random_subfolds(5, 4, 0, np.arange(120, 200), [300])
    np.testing.assert_array_equal(own, labels(build(*data), seed=4)[120:200])


def test_seeds_and_repeats_give_other_folds(build, data):
    first, second = cross_fit(build(*data), n_rep=2).repeats
    assert np.mean(first.labels == second.labels) < 0.3
    assert np.mean(second.labels == labels(build(*data), seed=1)) < 0.3
    again = cross_fit(build(*data), folds=second.labels).repeats[0]
    np.testing.assert_allclose(again.residuals, second.residuals)


def test_a_rare_treatment_is_spread_over_the_folds(build, data):
    y, _, x = data
    treated = np.arange(300) % 30 == 0
    fold = labels(build(y, treated, x))
    assert np.bincount(fold[treated]).tolist() == [2] * 5
    assert np.bincount(fold).tolist() == [60] * 5


def test_clusters_stay_whole(build, data):
    group = np.arange(300) % 20
    stage = cross_fit(build(*data, clusters={"g": group}))
    assert len(set(zip(group, stage.repeats[0].labels, strict=True))) == 20
    assert (stage.folds, stage.notes) == ("5, by cluster", ())


def test_two_way_folds_train_on_rows_that_share_neither_fold(build, data):
    y, d, x = data
    a, b = np.random.default_rng(1).integers(12, size=(2, 300))
    design = build(y, d, x, clusters={"a": a, "b": b})
    fit = cross_fit(design, learner="ols", folds=3).repeats[0]
    ones = np.column_stack([np.ones(300), x])
    for fold in range(9):
        test = fit.labels == fold
        train = (fit.labels // 3 != fold // 3) & (fit.labels % 3 != fold % 3)
        assert not set(a[train]) & set(a[test]) and not set(b[train]) & set(b[test])
        coef = np.linalg.lstsq(ones[train], y[train], rcond=None)[0]
        np.testing.assert_allclose(fit.residuals[test, 0], (y - ones @ coef)[test])


@pytest.mark.parametrize("k", [2, 5])
def test_two_way_folds_may_be_empty(build, data, slope, k):
    a = np.arange(300) % 10
    design = build(*data, clusters={"a": a, "b": (a + np.arange(300) // 150) % 10})
    assert slope(cross_fit(design, folds=k)) == pytest.approx(-1.5, abs=0.2)


def test_blocked_folds_are_contiguous(build, data):
    assert labels(build(*data), folds=3, blocked=True).tolist() == sorted(
        [0, 1, 2] * 100
    )


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.parametrize(
    "layout", [*map(Layout, [2, 3, 4, 5, 7, 40]), Layout(2, 2), Layout(5, 2)], ids=str
)
def test_inner_splits_stay_within_the_training_subfolds(layout, thin):
    splits = layout.inner(thin)
    train, held = (
        splits.training[splits.trained_on],
        splits.validation[splits.validated_on],
    )
    assert not (train & held).any()
    for fold, allowed in enumerate(layout.training):
        used = splits.serves[splits.group[fold]]
        assert (
            used.sum() >= (1 if thin and layout.ways == 1 else 2)
            and not (train | held)[used][:, ~allowed].any()
        )


def test_a_splitter_is_followed_and_given_the_clusters(build, data):
    group = np.arange(300) % 20
    fold = labels(build(*data, clusters={"g": group}), folds=ms.GroupKFold(4))
    for i, (_, test) in enumerate(ms.GroupKFold(4).split(group, groups=group)):
        assert (fold[test] == i).all()


def test_the_seed_drives_an_unseeded_splitter(build, data):
    splitter, design = ms.KFold(shuffle=True), build(*data)
    same, again, other = (labels(design, folds=splitter, seed=s) for s in (0, 0, 1))
    assert (same == again).all() and (same != other).any()
    assert splitter.random_state is None


def test_folds_that_split_clusters_get_a_note(build, data):
    design = build(*data, clusters={"g": np.arange(300) // 10})
    (note,) = cross_fit(design, folds=np.arange(300) % 2).notes
    assert "split 30 of the 30 clusters of g" in note.text and not note.warning


class Purged(ms.KFold):
    def split(self, *arguments):
        return ((train[5:], test) for train, test in super().split(*arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, 'only for learner="ols"'),
        ({"folds": 0}, "a count"),
        ({"folds": 2.5}, "a count"),
        ({"folds": np.zeros(300)}, "one fold"),
        ({"folds": [([0], [1], [2])]}, "pairs"),
        ({"folds": 301}, "cannot fill"),
        ({"folds": ms.TimeSeriesSplit()}, "exactly once"),
        ({"folds": ms.ShuffleSplit()}, "exactly once"),
        ({"folds": ms.GroupKFold()}, "cluster as groups"),
        ({"folds": Purged()}, "other training sets"),
        ({"folds": ms.KFold(), "n_rep": 2}, "same fixed folds"),
        ({"n_rep": 0}, "n_rep must"),
        ({"seed": None}, "seed must"),
        ({"n_jobs": 0}, "n_jobs must"),
        ({"progress": "yes"}, "progress must"),
    ],
)
def test_bad_options_say_what_is_allowed(build, data, options, message):
    with pytest.raises(OrthoregError, match=message):
        cross_fit(build(*data), **options)


@pytest.mark.parametrize(
    ("count", "message"), [(1, "1 cluster"), (3, "fewer than the 5")]
)
def test_too_few_clusters_are_counted(build, data, count, message):
    with pytest.raises(DataError, match=message):
        cross_fit(build(*data, clusters={"g": np.arange(300) % count}))


def test_repeats_fall_by_at_most_one_as_rows_are_added(frame):
    def repeats(nobs, moment):
        fit = orthoreg.plr("y ~ treat(d) + nuisance(x1)", frame[:nobs]).fit(
            moment=moment
        )
        return int(re.search(r"Repeats: +(\d+)", str(fit.summary()))[1])

    assert [repeats(n, "auto") for n in (400, 499, 500, 1000)] == [3, 2, 2, 1]
    assert repeats(400, "first") == 1  # its corrected score needs none
