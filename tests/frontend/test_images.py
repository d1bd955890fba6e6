"""Prompts with images become the tokens and patches that transformers' processors give."""

import base64
import itertools
import json
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import transformers
from PIL import Image

from mirjax import Prompt, SamplingParams
from mirjax.checkpoints import Source
from mirjax.frontend import Frontend
from mirjax.frontend.pictures import Picture
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from support.checkpoints import edit_json, make_vision_checkpoint
from support.image_oracle import image_processor
from support.images import asking, file_of, picture

PARAMS = SamplingParams()
MARKS = {"qwen3.5": "<|vision_start|><|image_pad|><|vision_end|>", "smolvlm": "<image>"}
A, B = picture(40, 60), picture(50, 25)
SIDES = (1, 3, 4, 15, 17, 30, 49, 97, 199)
both = pytest.mark.parametrize("name", MARKS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_vision_checkpoint(tmp_path_factory.mktemp("vision"), name) for name in MARKS}


def frontend_of(folder, **options):
    source = Source.find(folder)
    config = source.read_json("config.json")
    return Frontend(source.fetch_tokenizer(), {}, config, processor=source.read_processor, **options)


def test_an_image_as_a_table_stores_it_is_the_same_image(folders, tmp_path):
    frontend, data = frontend_of(folders["qwen3.5"]), file_of(A)
    (tmp_path / "a.png").write_bytes(data)
    expected = frontend.read_chat(asking("Hi", A), PARAMS)
    for image in ({"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / "a.png")}):
        messages = asking("Hi", image)
        messages[0]["content"] = np.array(messages[0]["content"], object)
        chat = frontend.read_chat(messages, PARAMS)
        prompt = frontend.read(Prompt(MARKS["qwen3.5"], images=np.array([image], object)), PARAMS)
        assert chat.token_ids == expected.token_ids
        assert (
            chat.request.encodings[0].digest
            == prompt.request.encodings[0].digest
            == expected.request.encodings[0].digest
        )


def refusal(source):
    assert source.refusal.code == ErrorCode.INVALID_PROMPT and not source.request.encodings
    return source.refusal.message


def summary(source):
    assert source.refusal is None
    return source.token_ids, [each[1:] for each in source.request.encodings]


def their_processor(name, folder, options=None):
    tokenizer, images = transformers.AutoTokenizer.from_pretrained(folder), image_processor(folder, options)
    if name == "smolvlm":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)

    class WithoutVideo(transformers.Qwen3VLProcessor):
        """Its video processor needs torchvision."""

        def check_argument_for_proper_class(self, *arguments):
            pass

    return WithoutVideo(images, tokenizer)


def rebuilt_tile(patches, where):
    tile = np.full((3, 16, 16), np.nan, np.float32)
    for patch, (row, column, _, _) in zip(patches, where, strict=True):
        tile[:, 4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = patch.reshape(3, 4, 4)
    return tile


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", None),
        ("qwen3.5", {"min_pixels": 5000, "max_pixels": 5000, "resample": 2, "image_mean": [0.1, 0.2, 0.3]}),
        ("qwen3.5", {"size": {"longest_edge": 600}}),
        ("smolvlm", None),
        ("smolvlm", {"size": {"longest_edge": 37}, "resample": 3, "image_std": [0.1, 0.2, 0.3]}),
        ("smolvlm", {"do_image_splitting": False, "do_normalize": False}),
    ],
)
def test_tokens_and_patches_equal_those_of_transformers_at_odd_sizes(folders, name, options):
    frontend, theirs = frontend_of(folders[name], image_options=options), their_processor(name, folders[name], options)
    text, most = f"a\n{MARKS[name]}\nb", 0
    for size in [*itertools.product(SIDES, repeat=2), (14, 2800)]:
        source = frontend.read(Prompt(text, images=picture(*size)), PARAMS)
        expected = theirs(text=[text], images=[Image.fromarray(picture(*size))])
        assert source.token_ids == list(expected["input_ids"][0])
        covered = [each.start + offset for each in source.request.encodings for offset in range(each.length)]
        assert covered == np.flatnonzero(np.equal(source.token_ids, theirs.image_token_id)).tolist()
        inputs = [each.content.inputs() for each in source.request.encodings]
        for each, (patches, where) in zip(source.request.encodings, inputs, strict=True):
            assert (patches.dtype, where.dtype) == (np.float32, np.int32)
            assert len(patches) == len(where) == each.rows == 4 * each.length
            most = max(most, each.rows)
        if name == "smolvlm":
            np.testing.assert_array_equal([rebuilt_tile(*each) for each in inputs], expected["pixel_values"][0])
        else:
            np.testing.assert_array_equal(inputs[0][0], expected["pixel_values"])
            assert [1, *np.multiply(source.request.encodings[0].grid, 2)] == expected["image_grid_thw"][0].tolist()
    assert most <= frontend.most_image_rows <= 1.3 * most


@both
def test_the_patches_of_a_token_are_consecutive(folders, name):
    source = frontend_of(folders[name]).read(Prompt(MARKS[name], images=picture(24, 36)), PARAMS)
    (first, *_), width = source.request.encodings, 4 if name == "smolvlm" else 6
    assert first.grid == (None if name == "smolvlm" else (2, 3))
    blocks = itertools.product((0, 2), range(0, width, 2), (0, 1), (0, 1))
    assert first.content.inputs()[1].tolist() == [[top + i, left + j, 4, width] for top, left, i, j in blocks]


@both
def test_chat_text_and_token_ids_agree(folders, name, tmp_path):
    frontend, theirs = frontend_of(folders[name]), their_processor(name, folders[name])
    text = frontend.tokenizer.apply_chat_template(asking("Hi", A, B), tokenize=False, add_generation_prompt=True)
    ids = frontend.tokenizer.encode(text, add_special_tokens=False)
    expected = summary(frontend.read(Prompt(token_ids=ids, images=[A, B]), PARAMS))
    assert expected[0] == list(theirs(text=[text], images=[A, B], add_special_tokens=False)["input_ids"][0])
    (path := tmp_path / "a.png").write_bytes(file_of(A))
    url = "data:image/png;base64," + base64.b64encode(file_of(A)).decode()
    parts = [{"type": "image", key: value} for key, value in {"image": A, "path": path, "url": url}.items()]
    for part in [*parts, *({"type": "image_url", "image_url": value} for value in (url, {"url": url}))]:
        messages = asking("Hi", None, B)
        messages[0]["content"][0] = part
        assert summary(frontend.read_chat(messages, PARAMS)) == expected
        assert messages[0]["content"][0] is part


@both
def test_expanded_token_ids_make_a_next_turn(folders, name):
    frontend, mark = frontend_of(folders[name]), MARKS[name]
    first = frontend.read(Prompt(f"a{mark}{mark}b", images=[A, B]), PARAMS)
    again = frontend.read(Prompt(token_ids=[*first.token_ids, 5], images=[A, B]), PARAMS)
    assert summary(again) == ([*first.token_ids, 5], summary(first)[1])
    more = first.token_ids + frontend.tokenizer.encode(f"{mark}c", add_special_tokens=False)
    whole = frontend.read(Prompt(f"a{mark}{mark}b{mark}c", images=[A, B, A]), PARAMS)
    assert summary(frontend.read(Prompt(token_ids=more, images=[A, B, A]), PARAMS)) == summary(whole)
    for images in ([A], [B, A], [A, B, A], []):
        assert "placeholders" in refusal(frontend.read(Prompt(token_ids=first.token_ids, images=images), PARAMS))


@both
def test_a_digest_follows_the_pixels_the_tile_and_the_settings(folders, name):
    def digests(image, **options):
        source = frontend_of(folders[name], image_options=options).read(Prompt(MARKS[name], images=image), PARAMS)
        return [each.digest for each in source.request.encodings]

    assert digests(A) == digests(file_of(A)) == digests(A, image_std=0.5)
    others = digests(A) + digests(picture(40, 60, seed=1)) + digests(A, resample=0) + digests(A, image_std=0.4)
    assert len(set(others)) == 4 * len(digests(A))


def test_a_waiting_request_holds_only_the_file_and_its_tiles_are_cut_once(folders, monkeypatch):
    frontend, decode, decoded = frontend_of(folders["smolvlm"]), Picture.decode, []
    monkeypatch.setattr(Picture, "decode", lambda self: decoded.append(self) or decode(self))
    image = Image.new("RGB", (900, 900), "teal")
    file, held = file_of(image), weakref.ref(image)
    source, copied = (frontend.read(Prompt("<image>", images=form), PARAMS) for form in (file, image))
    del image
    assert held() is None and not decoded
    contents = [each.content for each in source.request.encodings]
    assert not jax.tree.leaves(contents) and contents == [each.content for each in copied.request.encodings]
    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(lambda content: content.inputs(), contents))) == 10
    assert len(decoded) == 1 and len(pickle.dumps(source.request.encodings)) < len(file) + 2000


@both
def test_a_bad_request_is_refused_with_its_cause(folders, name):
    frontend, mark = frontend_of(folders[name], max_image_pixels=2400), MARKS[name]
    prompts = {
        "1 image but 0 placeholders": Prompt("Hi", images=A),
        "0 images but 1 placeholder ": Prompt(mark),
        "1 image but 2 placeholders": Prompt(mark * 2, images=A),
        "2 images but 1 placeholder ": Prompt(mark, images=[A, B]),
        "image 2 is damaged": Prompt(mark * 2, images=[A, file_of(B)[:-50]]),
        "image 1 ('gone.png') does not exist": Prompt(mark, images="gone.png"),
        "image 1 is 60 by 41 pixels, past the limit of 2,400": Prompt(mark, images=picture(41, 60)),
    }
    if name == "qwen3.5":
        prompts["image 1 is 201 by 1 pixels"] = Prompt(mark, images=picture(1, 201))
    for cause, prompt in prompts.items():
        assert cause in refusal(frontend.read(prompt, PARAMS))
    for messages in (asking(mark), asking(mark, A), [{"role": "user", "content": mark}]):
        assert "text has the image placeholder" in refusal(frontend.read_chat(messages, PARAMS))
    for part in ({"type": "image"}, {"type": "video", "url": "a.mp4"}, {"type": "text", "text": 1}, "Hi", {}):
        assert "has the part" in refusal(frontend.read_chat([{"role": "user", "content": [part]}], PARAMS))


def test_a_text_model_takes_no_images(tiny):
    frontend = frontend_of(tiny)
    for source in (frontend.read(Prompt("Hi", images=A), PARAMS), frontend.read_chat(asking("Hi", A), PARAMS)):
        assert "reads text alone, but was given image 1" in refusal(source)
    assert frontend.most_image_rows == 0
    with pytest.raises(InvalidArgumentError, match="no image_options"):
        frontend_of(tiny, image_options={"resample": 1})


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("smolvlm", {"do_image_spliting": False}, "did you mean 'do_image_splitting'"),
        ("smolvlm", {"do_image_splitting": "no"}, "True or False"),
        ("smolvlm", {"size": 512}, "must map longest_edge"),
        ("smolvlm", {"size": {"shortest_edge": 512}}, "must map longest_edge"),
        ("qwen3.5", {"do_image_splitting": False}, "no image option"),
        ("qwen3.5", {"size": {"longest_edge": 0}}, "positive integer"),
        ("qwen3.5", {"max_pixels": 100}, "give both min_pixels and max_pixels"),
        ("qwen3.5", {"image_std": [1, 0, 1]}, "positive number"),
    ],
)
def test_invalid_options_raise(folders, name, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        frontend_of(folders[name], image_options=options)


@both
def test_processor_settings_may_be_nested_and_text_needs_none(folders, name, tmp_path):
    folder, prompt = shutil.copytree(folders[name], tmp_path / "copy"), Prompt(MARKS[name], images=A)
    expected, file = summary(frontend_of(folder).read(prompt, PARAMS)), folder / "preprocessor_config.json"
    settings = json.loads(file.read_text())
    edit_json(file, merge_size=3, max_image_size={"longest_edge": 20})
    assert "but its model needs" in refusal(frontend_of(folder).read(prompt, PARAMS))
    file.unlink()
    bare = frontend_of(folder)
    assert "no preprocessor_config.json" in refusal(bare.read(prompt, PARAMS))
    assert bare.read_chat(asking("Hi"), PARAMS).refusal is None and bare.most_image_rows == 0
    edit_json(folder / "processor_config.json", image_processor=settings)
    assert summary(frontend_of(folder).read(prompt, PARAMS)) == expected


def test_a_template_in_the_older_file_gets_a_string_as_a_part(folders, tmp_path):
    folder = shutil.copytree(folders["smolvlm"], tmp_path / "copy")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "chat_template.json", chat_template="[{{ messages[0].content[0].text }}]")
    frontend = frontend_of(folder)
    source = frontend.read_chat([{"role": "user", "content": "Hi"}], PARAMS)
    assert frontend.tokenizer.decode(source.token_ids) == "[Hi]"
