"""Where the recorder stops at a limit, the report says what was not checked."""

import pytest

from tests.doctor.laws.scripts import assert_named, assert_quiet


def deep_terms(depth):
    return f"""
        def loss_of(x, y):
            out = model(x)
            for _ in range({depth}):
                out = out + 1e-6
            error = F.mse_loss(out, y)
            return error + out.abs().mean()
        fit(loss_of, model, steps=2)
    """


def many_terms(count):
    terms = "".join(f"    total = total + (out - {number}).square().mean()\n" for number in range(count))
    return f"def loss_of(x, y):\n    out, total = model(x), 0\n{terms}    return total\nfit(loss_of, model, steps=2)"


def many_losses(count):
    return "fit(lambda x, y: F.mse_loss(model(x), y), model, steps=1)\n" * count


def many_saved(count):
    return f"""
        def block(x):
            for _ in range({count}):
                x = x.sin()
            return x
        fit(lambda x, y: F.mse_loss(checkpoint(block, model(x), use_reentrant=False), y), model, steps=2)
    """


def many_results(count):
    return f"""
        def loss_of(x, y):
            results = checkpoint(lambda h: tuple(h + n for n in range({count})), model(x), use_reentrant=True)
            return F.mse_loss(torch.stack(results).mean(0), y)
        fit(loss_of, model, steps=2)
    """


@pytest.mark.parametrize(
    ("script", "within", "beyond", "words"),
    [
        (deep_terms, 4_900, 5_000, "a graph of more than 5,000 nodes"),
        (many_terms, 32, 33, "its first 32 lines"),
        (many_losses, 32, 33, "the first 32 places that call backward"),
        (many_saved, 64, 65, "the same tensors after its first 64"),
        (many_results, 64, 65, "the same tensors after its first 64"),
    ],
)
def test_a_limit_is_named_once_it_is_passed(script, within, beyond, words, tmp_path):
    assert assert_quiet(tmp_path, script(within), trace_all=True).unseen == []
    (unseen,) = assert_quiet(tmp_path, script(beyond), trace_all=True).unseen
    assert words in unseen


def accumulating(period):
    return f"""
        for number, (x, y) in enumerate(batches({3 * period})):
            if broken or number % {period} == 0:
                optimizer.zero_grad()  # here
            F.mse_loss(model(x), y).backward()
            if number % {period} == {period - 1}:
                optimizer.step()
    """


def test_steps_that_come_after_the_traced_passes_are_named(tmp_path):
    assert assert_quiet(tmp_path, accumulating(16)).unseen == []
    assert assert_quiet(tmp_path, accumulating(32), trace_all=True).unseen == []
    (unseen,) = assert_quiet(tmp_path, accumulating(32)).unseen
    assert "the order of clearing, clipping and optimizer.step()" in unseen


@pytest.mark.parametrize("period", [8, 32, 100])
def test_clearing_for_each_batch_is_found_however_long_the_accumulation(period, tmp_path):
    assert_named(tmp_path, accumulating(period), "cleared-before-step", "do not accumulate")
