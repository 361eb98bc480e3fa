"""What `status` and messages take for a secret, and what they leave readable."""

import pytest

from batchgang.watch.explain.secrets import secrets_in


@pytest.mark.parametrize(
    "command",
    [
        ["--hub-token", "hush-1"],
        ["--db_pass=hush-1"],
        ["wandb.api_key=hush-1"],
        ["bash", "-c", "cd x && OPENAI_APIKEY='hush-1' python a.py"],
        ["-H", "Authorization: Bearer hush-1"],
        ['{"lr": 1, "api_key": "hush-1"}'],
        ["--url=https://host/file?X-Amz-Signature=hush-1&part=2"],
        ["https://hush-1@host/repository.git"],
    ],
)
def test_a_secret_is_found(command):
    assert secrets_in(command, {}) == {"hush-1"}


def test_settings_that_only_sound_like_secrets_are_not():
    command = ["--tokenizer", "gpt2-large", "--max_tokens", "2048", "--use-token", "--passes=three"]
    assert secrets_in(command, {"TOKENIZERS_PARALLELISM": "false", "AUTHOR": "somebody"}) == set()
