import json

import pytest

from sparseloco_jax.data import load_tokenizer, prepare
from sparseloco_jax.data.tokenizer import as_rendered
from sparseloco_jax.errors import UserError
from tests.data.samples import (
    END,
    STOP,
    TEMPLATE,
    USER,
    S,
    chat,
    json_lines,
    opened,
    read,
    spelled,
    write_records,
)
from tests.data.samples import spelling_tokenizer as tokenizer_in


def tokens_of(tmp_path, text, mode="auto", **settings):
    (tmp_path / "a.jsonl").write_text(json_lines([text]))
    return read(tmp_path / "a.jsonl", tokenizer_in(tmp_path / "t", **settings), special_tokens=mode)


@pytest.mark.parametrize(
    ("text", "mode", "inside", "warned"),
    [
        ("was <s>40</s> now", "auto", ["was <s>40</s> now"], True),
        ("<s>40</s> now", "auto", ["40</s> now"], True),
        ("a<|user|>b</s>", "auto", ["a<|user|>b"], True),
        ("<s>framed</s>", "auto", ["framed"], False),
        ("<s>opened", "auto", ["opened"], False),
        ("closed</s>\n", "auto", ["closed"], False),
        ("<s>a</s><s>b</s>", "auto", ["a", END, S, "b"], False),
        ("<|user|>a<|stop|>\n", "auto", [USER, "a", STOP, "\n"], False),
        ("<s>framed</s>", "text", ["<s>framed</s>"], False),
        ("<s>a</s>b", "tokens", ["a", END, "b"], False),
    ],
)
def test_a_document_has_one_start_and_one_end(tmp_path, caplog, text, mode, inside, warned):
    assert tokens_of(tmp_path, text, mode) == spelled(S, *inside, END)
    assert ("--special-tokens tokens" in caplog.text) == warned


def test_a_tokenizer_that_splits_special_tokens_is_obeyed(tmp_path, caplog):
    tokens = tokens_of(tmp_path, "<s>a</s>", split_special_tokens=True)
    assert tokens == spelled(S, "<s>a</s>", END)
    assert not caplog.text


def test_a_text_file_and_a_prompt_keep_their_one_start(tmp_path):
    (tmp_path / "a.txt").write_text("<s>one</s>\n\n")
    assert read(tmp_path / "a.txt", folder := tokenizer_in(tmp_path / "t")) == spelled(
        S, "one", END
    )
    assert load_tokenizer(folder).encode("<s>one").tolist() == spelled(S, "one")


def test_a_zero_in_a_record_does_not_end_it(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text(json_lines(["\0a\0", "b"]))
    assert bytes(read(tmp_path / "a.jsonl")).decode() == "\ufffda\ufffd\0b\0"
    assert "special token" in caplog.text


def test_dropout_is_off_here_and_in_the_saved_copy(tmp_path):
    folder = tokenizer_in(tmp_path / "t", merges=[("a", "b")], dropout=0.5)
    assert load_tokenizer(folder).encode("ab" * 50).tolist() == [S] + [261] * 50
    assert json.loads(load_tokenizer(folder).files()["tokenizer.json"])["model"]["dropout"] is None


def test_the_saved_folder_keeps_the_template_and_the_stop_tokens(tmp_path):
    folder = tokenizer_in(tmp_path / "t")
    (tmp_path / "t/chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "t/generation_config.json").write_text('{"eos_token_id": [4, 1], "top_k": 5}')
    load_tokenizer(folder).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert (saved.templates["default"], saved.stop_tokens) == ("{{ messages }}", (END, STOP))
    assert json.loads(saved.files()["generation_config.json"])["top_k"] == 5
    assert saved.fingerprint == load_tokenizer(folder).fingerprint


def test_templates_are_read_from_their_files_as_any_text_is(tmp_path):
    folder = tokenizer_in(tmp_path / "t")
    (tmp_path / "t/chat_template.jinja").write_text("a\r\nb", "utf-8-sig")
    (tmp_path / "t/additional_chat_templates").mkdir()
    (tmp_path / "t/additional_chat_templates/tool_use.jinja").write_text("c", "utf-16")
    load_tokenizer(folder).save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").templates == {"default": "a\nb", "tool_use": "c"}


def test_a_model_takes_the_one_template_that_its_data_was_prepared_with(tmp_path):
    own, same, other, none = (
        load_tokenizer(tokenizer_in(tmp_path / str(n), chat_template=source))
        for n, source in enumerate(["a", "a", "b", None])
    )
    assert as_rendered(own, [same, none]) is own
    assert as_rendered(own, [none, other]) is other
    tuned = load_tokenizer(
        tokenizer_in(tmp_path / "tuned", chat_template="a", eos_token="<|stop|>")
    )
    assert as_rendered(own, [tuned]) is tuned
    wider = load_tokenizer(tokenizer_in(tmp_path / "wider", chat_template="b", pad_token="<pad>"))
    assert as_rendered(own, [wider]) is own
    with pytest.raises(UserError, match="different chat templates"):
        as_rendered(own, [same, other])


def test_a_base_model_takes_its_chat_models_tokenizer_for_conversations(tmp_path):
    base = tokenizer_in(tmp_path / "base")
    tuned = tokenizer_in(tmp_path / "tuned", chat_template=TEMPLATE, eos_token="<|stop|>")
    raw = write_records(tmp_path / "a.jsonl", [chat("a", "b")] * 99)
    prepare([raw], tmp_path / "shards", tokenizer=tuned)
    for corpus in (opened(raw, tokenizer=tuned), opened(tmp_path / "shards", tokenizer=base)):
        corpus.check_model(261, pretrained=base)
        assert corpus.tokenizer.end_token == STOP
    write_records(raw, [{"text": "some text"}] * 99)
    with pytest.raises(UserError, match="not that of the model"):
        opened(raw, tokenizer=tuned).check_model(261, pretrained=base)


@pytest.mark.parametrize("prepared", [False, True])
def test_an_added_token_beyond_the_embedding_is_refused_only_if_it_is_used(tmp_path, prepared):
    folder = tokenizer_in(tmp_path / "t", pad_token="<pad>")

    def corpus(name, text):
        (path := tmp_path / f"{name}.txt").write_text(text * 500)
        if prepared:
            prepare([path], path := tmp_path / name, tokenizer=folder, special_tokens="tokens")
        return opened(path, tokenizer=folder, special_tokens="tokens")

    corpus("unused", "ab").check_model(261, pretrained=folder)
    with pytest.raises(UserError, match=r"'<pad>' \(261\).*resize_token_embeddings"):
        corpus("used", "a<pad>").check_model(261, pretrained=folder)
    with pytest.raises(UserError, match="resize_token_embeddings"):
        corpus("other", "ab").check_model(200, pretrained=folder)


@pytest.mark.parametrize(
    "settings",
    [{"added_tokens_decoder": [1]}, {"added_tokens_decoder": {"x": {}}}, {"eos_token": 5}],
)
def test_damaged_settings_are_refused(tmp_path, settings):
    with pytest.raises(UserError, match="damaged"):
        load_tokenizer(tokenizer_in(tmp_path / "t", **settings))


def llama_2_like(folder, **settings):
    import tokenizers

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "▁a"]
    vocab = {piece: n for n, piece in enumerate(pieces)}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    model.normalizer = tokenizers.normalizers.Sequence(steps)
    model.add_special_tokens(pieces[:3])
    folder.mkdir()
    model.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def mistral_like(folder):
    llama_2_like(folder)
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return str(folder)


def qwen3_5_like(folder):
    """It names Qwen2's class, which unlike its own cuts a word at each combining mark."""
    import tokenizers
    from transformers import Qwen3_5Tokenizer

    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ķà"]  # Across क and ि.
    vocab = {piece: n for n, piece in enumerate(pieces)}
    Qwen3_5Tokenizer(vocab=vocab, merges=[("ķ", "à")]).save_pretrained(folder)
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "qwen3_5"}')
    return str(folder)


def with_older_files(folder):
    tokenizer_in(folder, tokenizer_class="PreTrainedTokenizerFast")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|stop|>", "pad_token": "<p>"}')
    return str(folder)


LISTED = {str(261 + n): {"content": t, "special": False} for n, t in enumerate(["<think>", "<p>"])}
SAVED_TOKENIZERS = {
    "SmolLM2": lambda folder: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "listed tokens": lambda folder: tokenizer_in(
        folder, added_tokens_decoder=LISTED, tokenizer_class="PreTrainedTokenizerFast"
    ),
    "older files": with_older_files,
    "Llama 2": llama_2_like,
    "legacy": lambda folder: llama_2_like(folder, legacy=True),
    "Mistral": mistral_like,
    "Qwen3.5": qwen3_5_like,
}


@pytest.mark.parity
@pytest.mark.parametrize("name", SAVED_TOKENIZERS)
def test_a_tokenizer_and_its_saved_copy_mean_what_they_mean_to_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    ours = load_tokenizer(source := SAVED_TOKENIZERS[name](tmp_path / "t"))
    ours.save(copy := tmp_path / "copy")
    for theirs in map(AutoTokenizer.from_pretrained, (source, copy)):
        assert ours.end_token == theirs.eos_token_id
        for text in ["a  1984 x\n\n1. y", " a a</s>a <think><p>", "naïve 日本語 कि"]:
            expected = theirs(text).input_ids
            assert ours.encode(text).tolist() == expected
            assert load_tokenizer(copy).encode(text).tolist() == expected
