"""The one rule for secrets: what it hides, and what it must leave as it is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtrn import redaction
from maxtrn.redaction import is_secret, redact, redact_config, redact_log, redact_settings, secret_arguments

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
    "group_key": "col_2024a",
    "table": "data/key=2024-01-05/p.txt",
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
        f"curl -u me:{KEY} https://host.invalid",
        f"curl -sSume:{KEY} --proxy-user=me:{KEY} --user 'me:two {KEY}' -U me:\"two {KEY}\"",
        f"curl https://host.invalid \\\n  -u {KEY}:",
        f"['curl', '-u', 'me:{KEY}', '--user', 'me:{KEY}']",
        f'"curl -u \\"me:{KEY}\\""',
        f"train.py --secret {KEY}",
        f"GET /v1/key={KEY}/rows",
        f"key: prod-{KEY}",
        f"pass: 3{KEY}",
        f"password: abc({KEY})",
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
        "https_proxy looks like a secret, so its value cannot be an argument. Use --secret https_proxy.",
        "data/key=2024-01-05/part0.txt does not exist, nor s3://bucket/user_key=A17B/x, nor ./token=bpe4096",
        "    key: list[object] = [source.identify(), tokenizer.fingerprint]",
        '    token = os.environ["MY_TOKEN"] or read(password=getpass.getpass())',
        "missing key: model.layers.0.self_attn.q_proj.weight, unexpected key: bert.layer.11.LayerNorm.lora_A.bias",
        "SyntaxError: Unexpected token: '}' at line 3",
        "pass: 3 fail: 0; pass: 12345, fail: 1",
        'docker run -u 1000:1000 x; curl -u "me:$PASSWORD" --user-agent a:b -u me https://host.invalid:80',
    ],
)
def test_a_log_keeps_the_rest(line):
    assert redact_log(line) == line


def test_variables_and_arguments():
    assert all(is_secret(name, "abc") for name in ("PGPASSWORD", "MY_KEY", "GH_PAT", "MYSQL_PWD", "A_SECRET_B"))
    assert not any(is_secret(name, "/nowhere") for name in ("PWD", "OLDPWD", "HF_TOKEN_PATH", "SSH_AUTH_SOCK_DIR"))
    harmless = ["--secret", "MY_TOKEN", "--key=keys/id_ed25519", "--ssh-option=PasswordAuthentication=no"]
    harmless += ["data.options.split=train", "data.options.name=wikitext-103-raw-v1", "train.options.eos_token=</s>"]
    harmless += [
        "data.train=data/key=2024-01-05/p.txt",
        "data.valid=key=2024-01-05/*",
        "model.init_from=./token=bpe4096",
    ]
    harmless += ["data.options.sort_key=col_2024a", "data.options.path=data/key=2024-01-05/p.txt"]
    assert list(secret_arguments(harmless)) == []
    given = ["--hf_token", "abc", f"data.options.any={KEY}", "train.options={'a': {'passwd': 1234}}"]
    assert list(secret_arguments(given)) == ["--hf_token", "data.options.any", "train.options"]
    assert list(secret_arguments([f"data.train=data/key={KEY}/p.txt", "a/api_key=plain"])) == ["key", "api_key"]


def test_a_sources_strings_are_hidden_in_messages_and_are_no_secrets_elsewhere(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    monkeypatch.setattr(redaction, "_source_strings", set())
    options = {
        "url": f"https://host.invalid/hooks/{KEY}",
        "pin": "4821",
        "split": "validation",
        "more": ["a\\b c\nd e"],
    }
    redaction.remember_secrets({"data.options": options})
    hidden = "{'url': '***', 'pin': '***', 'split': '***', 'more': ['***']}"
    assert redact(str(options)) == hidden and redact(json.dumps(options)) == hidden.replace("'", '"')
    assert redact(f"No answer for /hooks/{KEY}.") == "No answer for /hooks/***."
    assert redact("The validation loss at step 4821") == "The validation loss at step 4821"
    same = {"train": {"options": {"url": options["url"]}}}  # A resume compares these.
    assert redact_config(same) == same
