"""What a notebook shows of each value, and that no text in one becomes HTML, Markdown or a formula."""

import dataclasses
import html.parser
import shutil

import pytest
from IPython.core.formatters import DisplayFormatter
from markdown_it import MarkdownIt

import mirjax
from mirjax.simulation import MODELS
from support.engines import engine, greedy, random_prompts

pytestmark = pytest.mark.xdist_group("engine.test_lifecycle")
TRICKY = "\n<pre><b onclick='x'>&amp; \"$a$ \\(b\\)\n\n# title\n*c* [d](e) `f` <!-- 雪"
OUR_TAGS = {"div", "table", "tr", "th", "td", "pre", "details", "summary"}


class Page(html.parser.HTMLParser):
    """`texts` are those inside a `pre`, where MathJax does not look."""

    def __init__(self, source):
        super().__init__()
        self.open, self.texts, self.outside, self.rows = [], [], [], []
        self.feed(source)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        assert tag in OUR_TAGS and {name for name, _ in attributes} <= {"style", "class"}
        self.open.append(tag)
        self.rows += [[]] * (tag == "tr")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        data = data.removeprefix("\n")
        (self.texts if self.open[-1:] == ["pre"] else self.outside).append(data)
        if "tr" in self.open:
            self.rows[-1].append(data)


def page_of(value):
    source = DisplayFormatter().format(value)[0]["text/html"]
    assert MarkdownIt().render(source) == source
    source.encode()
    page = Page(source)
    assert set(page.outside) <= {"config", "the rest are 0"}
    return page


def test_text_from_anywhere_is_shown_as_it_is(tiny, tmp_path):
    with engine(shutil.copytree(tiny, tmp_path / TRICKY)) as llm:
        handle = llm.submit(mirjax.Prompt("a", context_key=TRICKY), greedy(2))
        state, out = llm.state, llm.generate("b", greedy(2))
        out[0] = dataclasses.replace(handle.result(), text=TRICKY)
        failed = dataclasses.replace(out[0], text="", error=TRICKY)
    report = mirjax.simulate("synthetic", limit=2, model=dataclasses.replace(MODELS["qwen3-8b"], name=TRICKY))
    for value in (llm, state, out, out[0], failed, report):
        assert any(TRICKY in text for text in page_of(value).texts), type(value)
    assert ["status", "closed"] in page_of(llm).rows


def test_what_cannot_be_seen_is_spelt_out_and_long_things_are_cut(llm):
    out = llm.generate("a", greedy(2))
    assert r"a\x1b\u202e\ud800" in page_of(dataclasses.replace(out[0], text="a\x1b\u202e\ud800")).texts
    assert "x" * 2000 + "… (8,000 more characters)" in page_of(dataclasses.replace(out[0], text="x" * 10_000)).texts
    out *= 1000
    assert len(page_of(out).rows) == 51 and "and 950 more" in page_of(out).texts
    out.append("something else")
    assert "text/html" not in DisplayFormatter().format(out)[0]
    assert page_of(llm.generate([])).texts == ["0 completions"]


def test_a_state_a_plan_and_the_stats_say_what_is_going_on(llm):
    assert page_of(llm.step()).texts == ["Plan: nothing to run"]
    llm.submit(mirjax.Prompt(token_ids=[1], timeout_s=1e-9), greedy())
    for prompt in random_prompts(8, 40, 4):
        llm.submit(mirjax.Prompt(token_ids=prompt, context_key="talk" if len(prompt) < 9 else None), greedy())
    plan = page_of(llm.step()).rows
    assert plan[1:3] == [["1", "prefill", "0", "8", "1"], ["2", "prefill", "0", "24", "0"]]
    assert plan[4][:2] == ["0", "timeout"]
    assert [row[:5] for row in page_of(llm.state).rows[:4]] == [
        ["request", "phase", "prompt", "output", "computed"],
        ["1", "decode", "8", "1", "8"],
        ["2", "prefill", "40", "0", "24"],
        ["3", "blocked", "4", "0", "0"],
    ]
    stats = dict(page_of(llm.stats()).rows)
    assert (stats["computed_tokens"], stats["running"]) == ("32", "2") and "drafts" not in stats
    llm.cancel_all()
