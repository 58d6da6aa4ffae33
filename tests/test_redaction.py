"""The one rule for secrets: what it hides, and what it must leave as it is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtrn.redaction import is_secret, redact_config, redact_log, redact_settings, secret_arguments

KEY = "Zq7marked4Kx"
NAMES = """token api_key apiKey API-KEY accessToken access_token refresh_token private_key privateKey passwd password
pwd db_pass passphrase client_secret secret_key AWS_SECRET_ACCESS_KEY aws_access_key_id credentials auth Authorization
x-api-key cookie sas_token sig signature jwt pat key service_token encryption_key connection_string""".split()
TEXTS = [
    f"https://{KEY}@host.invalid/a",
    f"https://me:{KEY}@host.invalid/a",
    f"redis://:{KEY}@host.invalid",
    f"https://host.invalid/a?b=1&access_token={KEY}",
    f"https://host.invalid/a?password={KEY}",
    f"Bearer {KEY}",
    f"host=db user=me password={KEY}",
    f"DefaultEndpointsProtocol=https;AccountKey={KEY}==;",
    f"hf_{KEY * 3}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----",
]
HARMLESS = {
    "loss": "ipo",
    "tokenizer": "HuggingFaceTB/SmolLM2-135M",
    "eos_token": "<|end_of_text|>",
    "mask_token": "[MASK]",
    "stop_token": "\n\n",
    "max_tokens": 512,
    "token_dropout": "linear",
    "sort_key": "created_at",
    "reward_key": "humanScore",
    "key_dim": 64,
    "password_file": "~/mine",
    "author": "Someone",
    "bypass": "everything1",
    "source": "hf://datasets/org/name@0123abcd",
    "template": "Question: {question}\nKey: {answer}",
}


@pytest.mark.parametrize("section", ["train", "model", "optimizer"])
def test_options_keep_all_but_their_secrets(section):
    secrets = dict.fromkeys(NAMES, KEY) | {f"text{index}": text for index, text in enumerate(TEXTS)}
    secrets |= {"headers": {"X-Mine": KEY}, "login": {"credentials": {"user": KEY}}, "basic_auth": ["me", KEY]}
    stored = redact_config({section: {"options": secrets | HARMLESS | {"db_password": 20260101}}})
    assert [name for name, value in stored[section]["options"].items() if KEY in str(value)] == []
    assert HARMLESS.items() <= stored[section]["options"].items() and "20260101" not in str(stored)
    assert redact_config(stored) == stored


@given(st.recursive(st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner)))
def test_no_string_of_a_sources_options_is_kept(value):
    for settings in ({"data": {"options": {"a": value}}}, {"data.options": {"a": value}}, {"data.options.a": value}):
        strings = set(json.dumps(redact_settings(settings)).split('"')[1::2])
        assert strings <= {"data", "options", "data.options", "data.options.a", "a", "b", "***"}


@pytest.mark.parametrize(
    "line",
    [
        *TEXTS,
        *(f"{name}={KEY}" for name in NAMES),
        f"> Authorization: Bearer {KEY}",
        f"authorization: Basic {KEY}==",
        f"python train.py --password {KEY} --lr 1",
        f"['train.py', '--hf-token', '{KEY}']",
        f"docker run --env=HF_TOKEN={KEY}",
        f'{{"passwd": "two {KEY} words"}}',
        f'"{{\\"apiKey\\": \\"{KEY}\\"}}"',
        f"  wandb_api_key ................ {KEY}",
        f"token = '{KEY}'",
    ],
)
def test_a_log_loses_its_secrets(line):
    assert KEY not in (hidden := redact_log(f"before\n{line}\nafter")) and hidden.endswith("\nafter")


@pytest.mark.parametrize(
    "line",
    [
        "step 3 | tokens: 123456789 | time per token: 0.00012345678 | eos_token: <|endoftext|>",
        "  tokenizer_type .......... HuggingFaceTokenizer",
        '{"flops_per_token": 1234567.0} {"token": 12345.678} {"hf_token": null} ms/token: 12.345678|loss: 2',
        "  hf_token ................ None",
        "KeyError: key: model.layers.weight",
        'export HF_TOKEN="$HF_TOKEN"; token <HF_TOKEN>',
        "--secret takes a name only. Use --secret MY_TOKEN.",
        "me@host: Permission denied (publickey,password). ssh://git@host.invalid/a",
        "the bearer of this letter",
    ],
)
def test_a_log_keeps_the_rest(line):
    assert redact_log(line) == line


def test_variables_and_arguments():
    assert all(is_secret(name, "abc") for name in ("PGPASSWORD", "MY_KEY", "GH_PAT", "MYSQL_PWD", "A_SECRET_B"))
    assert not any(is_secret(name, "/nowhere") for name in ("PWD", "OLDPWD", "HF_TOKEN_PATH", "SSH_AUTH_SOCK_DIR"))
    harmless = ["--secret", "MY_TOKEN", "--key=keys/id_ed25519", "--ssh-option=PasswordAuthentication=no"]
    harmless += ["data.options.split=train", "data.options.name=wikitext-103-raw-v1", "train.options.eos_token=</s>"]
    assert list(secret_arguments(harmless)) == []
    given = ["--hf_token", "abc", f"data.options.any={KEY}", "train.options={'a': {'passwd': 1234}}"]
    assert list(secret_arguments(given)) == ["--hf_token", "data.options.any", "train.options"]
