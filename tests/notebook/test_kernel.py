"""The extension in a real ipykernel."""

import re

import pytest

MAGIC = "%%magpy --backend eager --wait\n"
COUNTS = "s = magpy_nb.stats(); s.hits, s.misses, s.graphs, s.compiles, s.breaks"


@pytest.fixture(scope="module")
def shared_kernel(start_kernel):
    return start_kernel()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%magpy reset")
    return shared_kernel


def test_value_await_and_summary(kernel):
    kernel.run("import asyncio")
    for _ in range(2):
        outputs = kernel.run(MAGIC + "await asyncio.sleep(0.01)\ny = x + 1\ny.sum()")
    assert outputs["execute_result"][0]["data"]["text/plain"] == "tensor(10.)"
    assert "1 hit" in outputs["display_data"][0]["data"]["text/plain"]
    assert outputs["stream"] == []
    assert kernel.run(MAGIC + "x.sum();")["execute_result"] == []


@pytest.mark.parametrize("cell", [MAGIC + "x @ torch.ones(3)", "%%magpy --fast\nx"])
def test_failed_cell_is_reported_as_failed(kernel, cell):
    assert kernel.attempt(cell)[0] == "error"


def test_widget_has_static_fallbacks(kernel):
    kernel.run(MAGIC + "y = x + 1")
    view, output = kernel.run("%magpy_stats")["display_data"]
    assert set(view["data"]) == {"application/vnd.jupyter.widget-view+json", "text/plain"}
    assert set(output["data"]) == {"text/html", "text/plain"}
    assert re.search(r"In\[\d+\] +2 +y = x \+ 1", output["data"]["text/plain"])


def test_a_kernels_first_training_step_has_no_break(start_kernel):
    kernel = start_kernel()
    kernel.run("w = torch.ones(3, requires_grad=True); opt = torch.optim.SGD([w], lr=0.1)")
    step = "loss = w.square().sum(); opt.zero_grad(); loss.backward(); opt.step()"
    kernel.run(f"{MAGIC}for _ in range(5): {step}")
    (output,) = kernel.run("s = magpy_nb.stats(); s.hits >= 3, s.breaks")["execute_result"]
    assert output["data"]["text/plain"] == "(True, 0)"


def test_without_a_compiler_the_cell_runs_and_one_line_says_what_to_install(start_kernel, tmp_path):
    kernel = start_kernel(PATH=str(tmp_path), CXX="g++", MAGPY_CACHE_DIR=str(tmp_path / "cache"))
    runs = [kernel.run("%%magpy --wait --quiet\n(x * 2 + 1).sum()") for _ in range(3)]
    assert {run["execute_result"][0]["data"]["text/plain"] for run in runs} == {"tensor(16.)"}
    (line,) = [output["data"]["text/plain"] for run in runs for output in run["display_data"]]
    assert "Install g++" in line
    assert [run["stream"] for run in runs] == [[], [], []]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
        ("openai-community/gpt2", "CausalLM"),
    ],
    ids=["distilbert", "gpt2"],
)
def test_pretrained_model_is_one_inductor_graph(kernel, name, task):
    kernel.run(f"""
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelFor{task}.from_pretrained({name!r}).eval()
def encode(*texts):
    return tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt")
def check():
    with torch.no_grad():
        torch.testing.assert_close(logits, model(**batch).logits, rtol=1e-4, atol=1e-4)
batch = encode("A fine film.", "It was far too long, and dull.")
with torch.no_grad():
    model(**batch)
""")
    cell = "%%magpy --wait\nwith torch.no_grad():\n    logits = model(**batch).logits"
    kernel.run(cell)
    kernel.run("check()\nbatch = encode('Other words, and another mask.', 'Good.')")
    kernel.run(cell)
    kernel.run("check()")
    assert kernel.evaluate(COUNTS) == "(1, 1, 1, 1, 0)"
    graphs = "s.to_frame('graphs')[['backend', 'state']].values.tolist()"
    assert kernel.evaluate(graphs) == "[['inductor', 'compiled']]"
