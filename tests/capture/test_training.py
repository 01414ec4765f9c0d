"""A training step is one graph, and leaves everything as eager does."""

import pytest
import torch
from harness import Pair, counts, explanations

import magpy_nb

MODEL = """
    import numpy as np
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(0.2))
    model.append(nn.Linear(3, 1))
    model[1].requires_grad_(False)
    data, target = torch.randn(6, 2), torch.randn(6, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses, step = [], 0
    def forward():
        return F.mse_loss(model(data), target)
"""
STEP = """
    def run():
        global loss
        opt.zero_grad()
        loss = forward()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        losses.append(loss.item())
        return norm, list(opt.state.values())
"""
OPTIMISERS = [
    f"{name}(model.parameters(), lr=0.01, weight_decay=0.1, {extra} {form})"
    for name, extra in [
        ("SGD", "momentum=0.9,"),
        ("Adam", "amsgrad=True,"),
        ("AdamW", ""),
        ("RMSprop", "centered=True,"),
        ("Adagrad", "lr_decay=0.1,"),
    ]
    for form in ("", "foreach=True", "fused=True")
    if (name, form) != ("RMSprop", "fused=True")
]


def train(*sources, warm=4):
    """After a few steps, each further one is a hit on a graph that is already there."""
    pair = Pair(MODEL)
    for source in sources:
        pair.change(source)
    before = pair.run(warm) and magpy_nb.stats()
    pair.run(4).expect(hits=before.hits + 4, graphs=before.graphs)
    assert before.graphs <= 4
    return pair


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimiser_with_a_schedule(optimiser):
    schedule = """
        sched, _step = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 100), run
        def run():
            result = _step()
            sched.step()
            return result
    """
    train(f"opt = torch.optim.{optimiser}", STEP, schedule)


@pytest.mark.parametrize(
    "body",
    [
        """
        forward().backward()
        with torch.no_grad():
            for p in model[0].parameters():
                p -= 0.1 * min(1, step / 100) * p.grad
                p.data.mul_(0.99).add_(p.grad.data, alpha=1 / step)
                p.grad.zero_()
        """,
        """
        opt.zero_grad(set_to_none=False)
        (forward() * np.sqrt(betas[step]) + math.cos(step)).backward()
        opt.param_groups[0]["lr"] = betas[step] / 2
        opt.step()
        """,
        """
        opt.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = forward()
        loss.backward()
        opt.step()
        print(loss, loss * 2)
        losses.append({"loss": loss.item() * len(data), "text": f"{loss:.3f}"})
        """,
        """
        opt.zero_grad()
        point = torch.randn(6, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(model(point).sum(), point, create_graph=True)
        (slope.norm(dim=1) - 1).pow(2).mean().backward()
        opt.step()
        return point, slope
        """,
        """
        model[1].requires_grad_(False)
        model.zero_grad()
        out = model(data)
        out.backward(torch.ones_like(out))
        opt.step()
        return out, out[0], out.detach(), out * 2
        """,
    ],
    ids=["by hand", "numpy schedule", "autocast", "gradient penalty", "frozen layer"],
)
def test_step_is_one_graph(body):
    header = "def run():\n        global step\n        step += 1"
    train("betas = np.linspace(0.1, 0.2, 50)", header + body)


def test_accumulation():
    pair = Pair(MODEL).change("""
        def run():
            global step
            step += 1
            (forward() / 3).backward()
            if step % 3 == 0:
                opt.step()
                opt.zero_grad()
    """)
    pair.run(12).expect(hits=8, graphs=4)


def test_spent_loss_raises_eagers_error():
    pair = train(STEP)
    pair.change("name = type(loss.grad_fn).__name__")
    pair.change("def run():\n loss.backward()").run(1, raises=RuntimeError)
    assert "a second time" in pair.error[1]


@pytest.mark.parametrize(
    "loss, keywords", [("forward()", "retain_graph=True"), ("model[0].bias.sum()", "")]
)
def test_history_that_backward_left_usable_stays_usable(loss, keywords):
    source = (
        f"def run():\n global loss\n opt.zero_grad()\n loss = {loss}\n loss.backward({keywords})"
    )
    train(source).change("loss.backward()")


@pytest.mark.parametrize(
    "hook",
    [
        "model[0].weight.register_hook(lambda g: losses.append('hook') or g * 2)",
        "model[0].weight.register_post_accumulate_grad_hook(lambda p: losses.append('hook'))",
        "model[4].register_full_backward_hook(lambda m, a, b: losses.append('hook'))",
    ],
)
def test_hook_that_is_added_later_runs(hook):
    pair = train(STEP).change(f"_handle = {hook}").run(4)
    assert pair.jitted.names["losses"].count("hook") == 4
    assert any("backward pass runs in eager" in reason for reason in explanations())


def test_checkpoint_and_custom_function_in_one_step():
    pair = Pair(MODEL).change("""
        from torch.utils.checkpoint import checkpoint
        class Flip(torch.autograd.Function):
            forward = staticmethod(lambda ctx, t: t.clone())
            backward = staticmethod(lambda ctx, g: -g * step)
        def run():
            global step
            step += 1
            opt.zero_grad()
            Flip.apply(checkpoint(model, data, use_reentrant=False)).sum().backward()
            opt.step()
    """)
    pair.run(5)
    assert magpy_nb.stats().hits > 0


def test_bad_label_leaves_the_state_that_eager_leaves():
    pair = train("""
        labels = torch.zeros(6, dtype=torch.long)
        def run():
            opt.zero_grad()
            F.cross_entropy(model(data), labels).backward()
            opt.step()
    """)
    pair.change("labels[2] = 7").run(1, raises=IndexError).change("labels[2] = 0").run(2)


def test_error_under_autocast_turns_it_off():
    pair = Pair("""
        index = torch.tensor([0])
        def run():
            with torch.autocast("cpu"):
                return (x @ x).expand(2)[index]
    """)
    pair.run(2).change("index += 5").run(1, raises=IndexError).expect(hits=1)
    assert not torch.is_autocast_enabled("cpu")


def test_autocasts_dtype_is_guarded_only_where_it_is_used():
    source = """
        def run():
            torch.set_autocast_enabled("cpu", {})
            y = x[None] @ x[:, None]
            torch.set_autocast_enabled("cpu", False)
            return y
    """
    for is_on, hits, graphs in ((False, 3, 1), (True, 2, 2)):
        magpy_nb.reset()
        pair = Pair(source.format(is_on)).run(2)
        with torch.autocast("cpu", dtype=torch.float16, enabled=False):
            pair.run(2).expect(hits, graphs)


def test_unknown_call_under_autocast():
    Pair("""
        def run():
            with torch.autocast("cpu"):
                y = x @ x
                os.getpid()
                return y * 2
    """).run(4).expect(hits=2, graphs=2, breaks=1)


def test_counter_that_shares_memory_with_a_written_tensor():
    Pair("""
        count = x[0]
        def run():
            x.add_(1)
            return x * count.item()
    """).run(5).expect(hits=3, graphs=2, breaks=1)


def test_large_gradients_are_freed_before_the_graph(monkeypatch):
    monkeypatch.setattr("magpy_nb.capture.tracer.stepping.EARLY_RELEASE_BYTES", 1)
    model, seen = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    def backend(module, inputs):
        return lambda *tensors: seen.append(model[0].weight.grad) or module(*tensors)

    def step():
        optimiser.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimiser.step()

    step()
    for _ in range(4):
        magpy_nb.compile(step, backend=backend, wait=True)()
    assert seen == [None] * 3
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}


@pytest.mark.parametrize("schedule", ["StepLR(opt, 9)", "MultiStepLR(opt, [9, 12])"])
def test_late_change_of_the_learning_rate_makes_no_graph(schedule):
    pair = train(f"""
        sched, history = torch.optim.lr_scheduler.{schedule}, {{}}
        def run():
            opt.zero_grad()
            loss = forward()
            loss.backward()
            opt.step()
            sched.step()
            history[sched.last_epoch] = math.exp(loss.item())
            print({{"loss": round(loss.item(), 2)}})
    """)
    graphs = magpy_nb.stats().graphs
    pair.run(8).change("opt.param_groups[0]['lr'] = 0.5").run(1)
    assert (magpy_nb.stats().graphs, magpy_nb.stats().breaks) == (graphs, 0)


def test_step_that_is_skipped_on_a_bad_loss():
    pair = train("""
        def run():
            opt.zero_grad()
            loss = forward()
            if not torch.isfinite(loss):
                return "skipped"
            loss.backward()
            opt.step()
    """)
    pair.change("target[0] = math.inf").run(2).change("target[0] = 0").run(2)
    assert magpy_nb.stats().breaks == 0


@pytest.mark.parametrize("start", [0.5, 2.0**24 - 3, -2.0])
def test_counter_is_read_as_its_tensor_holds_it(start):
    pair = Pair("""
        count = torch.zeros(())
        def run():
            count.add_(1)
            return x.double() * count.item(), str(count.item())
    """)
    pair.run(3).change(f"count.fill_({start})").run(6).expect(hits=7)


@pytest.mark.parametrize(
    "body",
    [
        """
        model.zero_grad()
        forward().backward()
        for p in model[0].parameters():
            p.data -= 0.1 * p.grad.data.clamp_(-1, 1)
        for p in model[4].parameters():
            p.data = 0.9 * p.data - 0.1 * p.grad
        """,
        """
        opt.zero_grad()
        loss = forward() / len(_loader)
        _bar.set_postfix(loss=loss.item(), step=step)
        _bar.update(1)
        loss.backward()
        opt.step()
        """,
        """
        global total, logits
        opt.zero_grad()
        point = torch.rand(6, 2)
        point.requires_grad = True
        logits = point @ model[0].weight.T + model[0].bias
        loss = logits.exp().mean()
        total = 0.1 * loss + 0.9 * total
        loss.backward()
        """,
    ],
    ids=["through .data", "progress bar", "running mean"],
)
def test_idiom_is_one_graph(body):
    setup = """
        import io, tqdm
        _bar, total = tqdm.tqdm(file=io.StringIO()), 0
        _loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), shuffle=True)
    """
    train(setup, f"def run():{body}").change("shown = _bar.n, _bar.postfix")


def test_second_loss_keeps_the_history_that_the_first_pass_left():
    pair = Pair(MODEL).change("""
        def run():
            opt.zero_grad()
            hidden = model[0](data).tanh()
            first, second = hidden.square().sum(), model[4](hidden).sum()
            first.backward()
            second.backward(inputs=list(model[4].parameters()))
            opt.step()
    """)
    pair.run(5)
    assert magpy_nb.stats().hits == 3


@pytest.mark.parametrize(
    "make", ["checkpoint(model, data, use_reentrant=False)", "Same.apply(model(data))"]
)
def test_backward_leaves_another_history_alone(make):
    pair = Pair(MODEL).change(f"""
        from torch.utils.checkpoint import checkpoint
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda ctx, t: t.clone())
            backward = staticmethod(lambda ctx, g: g)
        w = torch.ones(1, requires_grad=True)
        def run():
            fake = {make} + 1
            (w * fake.detach()).sum().backward()
            fake.sum().backward()
    """)
    pair.run(5)
    assert magpy_nb.stats().hits >= 3


def test_history_from_outside_may_come_to_life():
    pair = Pair("""
        w, v = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
        feature = v.exp()
        feature.sum().backward()
        def run():
            global out
            w.grad, out = None, feature + 1
            w.exp().sum().backward()
    """)
    pair.run(4).change("feature = v.exp()").run(2).change("out.sum().backward()").expect(4)


def test_detach_in_place_is_not_lost():
    Pair("""
        w = torch.ones(4, requires_grad=True)
        def run():
            w.grad, hidden = None, w * 2
            torch.detach_(hidden)
            (hidden * w).sum().backward()
    """).run(4)
    assert magpy_nb.stats().breaks == 1


def test_loop_that_holds_a_backward_is_one_graph_for_each_turn():
    pair = Pair(MODEL).change("""
        turns = 5
        def run():
            for at in range(turns):
                opt.zero_grad()
                model(data[at : at + 2]).square().mean().backward()
                opt.step()
    """)
    pair.run(1).change("turns = 4").run(2).expect(hits=3 + 8)


def test_test_of_a_mask_chooses_between_two_graphs():
    pair = Pair(MODEL).change("""
        masks = torch.tensor([[1] * 6, [1, 0] * 3])
        def run():
            global step
            step += 1
            mask = masks[step % 2].bool()[:, None]
            opt.zero_grad()
            (model(data) * (1 if mask.all() else mask)).sum().backward()
    """)
    pair.run(5)
    before = magpy_nb.stats()
    pair.run(10).expect(before.hits + 10, before.graphs)


def test_each_turn_is_a_hit_though_it_starts_with_an_unknown_call():
    Pair("""
        def run():
            for _ in range(100):
                os.getpid()
                x.add_(1)
    """).run(1).expect(hits=98)


def test_gradient_that_shares_memory_with_its_seed():
    Pair("""
        w = torch.ones(2, 2, requires_grad=True)
        def run():
            w.grad = None
            w.view(4).backward(x)
            w.grad.mul_(2)
    """).run(4).expect(hits=2, graphs=2, breaks=1)
