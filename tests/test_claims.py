"""Verdicts on scores that are made up, so that each is known."""

import pandas as pd
import pytest
import scipy.stats
from made_up import Job

from regrow.figures import claims
from regrow.figures.claims import FAILS, HOLDS, INCONCLUSIVE, Finding
from regrow.results.arm import Arm

BASE, NOISE = pd.Series([90.0, 100.0, 110.0]), pd.Series([-0.01, 0.0, 0.01])


@pytest.mark.parametrize("mean", [-3, -2.5, -2.4, -0.1, 0, 0.1, 2.4, 2.5, 3])
def test_a_verdict_is_that_of_a_t_test(mean):
    values = pd.Series([-1.0, 0.0, 1.0]) + mean
    significant = scipy.stats.ttest_1samp(values, 0).pvalue < 0.05
    assert claims.negative(values) == (INCONCLUSIVE if not significant else HOLDS if mean < 0 else FAILS)


@pytest.mark.parametrize(("value", "verdict"), [(-0.5, HOLDS), (0.0, INCONCLUSIVE), (0.5, FAILS)])
def test_seeds_that_agree_settle_anything_but_a_tie(value, verdict):
    assert claims.negative(pd.Series([value] * 3)) == verdict


@pytest.mark.parametrize(("ratio", "by", "verdict"), [(0.89, 0.1, HOLDS), (0.91, 0.1, FAILS), (1.005, 0, FAILS)])
def test_a_margin_is_a_share_of_the_rivals_score(ratio, by, verdict):
    assert claims.lower({"ours": ratio * BASE + NOISE, "theirs": BASE}, "ours", "theirs", by=by).verdict == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(1.015, HOLDS), (1.025, FAILS)])
def test_no_worse_allows_two_percent_more(ratio, verdict):
    assert claims.lower({"ours": ratio * BASE + NOISE, "theirs": BASE}, "ours", by=claims.NO_WORSE).verdict == verdict


def test_the_closest_rival_is_shown_with_the_paired_difference():
    scores = {"far": BASE + 50, "ours": BASE, "near": BASE.add([4, 5, 6]), "zenith": BASE + 90}
    shown = "ours: 100 ± 25; near: 105 ± 27; difference -5.0 ± 2.5"
    assert claims.lower(scores, "ours") == claims.lower(scores, "ours", "near", by=0.01) == (shown, HOLDS)
    assert claims.lower(scores, "near", "far").verdict == HOLDS
    assert claims.lower(scores, "near").verdict == FAILS


def test_a_rival_that_lacks_a_seed_is_shown_and_leaves_the_claim_open():
    found = claims.lower({"ours": BASE, "near": BASE + 1, "short": BASE[:2] + 50}, "ours")
    assert ("short: " in found.value, found.verdict) == (True, INCONCLUSIVE)
    found = claims.lower({"ours": BASE, "better": BASE - 1, "short": BASE[:2] + 50}, "ours")
    assert ("short: " in found.value, found.verdict) == (True, FAILS)


def test_of_rivals_that_tie_the_first_by_name_is_shown():
    assert "; a: " in claims.lower({"ours": BASE, "a": BASE + 1, "b": BASE + 1}, "ours", "b", "a").value


@pytest.mark.parametrize(("bound", "most", "least"), [(70, FAILS, HOLDS), (130, HOLDS, FAILS)])
def test_a_bound_has_its_side(bound, most, least):
    assert (claims.at_most(BASE, bound), claims.at_least(BASE, bound)) == (("100 ± 25", most), ("100 ± 25", least))


def test_a_late_claim_reads_the_last_fifth_of_the_run():
    arms = {"slow": Arm([Job(mse=[[9] * 8 + [1, 2]] * 2)]), "quick": Arm([Job(mse=[[2] * 10] * 2)])}

    def verdict(**settings):
        return claims.late("text", "published", "mse", "slow", "quick", **settings).judge(arms).verdict

    assert [verdict(), verdict(start=0.7), verdict(by=0.2), verdict(by=0.3)] == [HOLDS, FAILS, HOLDS, FAILS]
    assert claims.over(arms, "mse", 1)["slow"].tolist() == [2, 2]
    assert claims.over(arms, "mse", 0.7)["slow"].tolist() == [4, 4]
    assert claims.over(arms, "mse", 0.7, 0.9)["slow"].tolist() == [5, 5]


def test_several_findings_have_the_worst_verdict_and_spell_out_those_that_do_not_hold():
    findings = {"a": Finding("1", HOLDS), "b": Finding("2", INCONCLUSIVE), "c": Finding("3", FAILS)}
    assert claims.each(findings) == ("1 of 3 hold. b: 2. c: 3", FAILS)
    del findings["c"]
    assert claims.each(findings) == ("1 of 2 hold. b: 2", INCONCLUSIVE)
    del findings["b"]
    assert claims.each(findings) == ("1 of 1 hold", HOLDS)
