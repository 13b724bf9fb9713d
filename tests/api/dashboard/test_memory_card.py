"""New job says whether a pretrained model fits."""

from playwright.sync_api import expect

from tests.api.test_memory import files_of

SPEC = "trainer: {{kind: language_model, network: {{pretrained: {}}}}}\ndata: {{train: texts, max_tokens: 64}}"


def test_it_shows_the_estimate_as_the_spec_is_typed_also_on_a_phone(page, tab, client, tmp_path):
    (texts := tmp_path / "texts.jsonl").write_text('{"text": "Hello."}\n')
    client.upload([texts], "texts")
    page.set_viewport_size({"width": 360, "height": 800})
    tab.visit("new")
    card = page.locator("section", has=page.get_by_role("heading", name="Memory"))
    for model, words, weights in [("GPT-2", "Fits", "494 MB"), ("Llama-3.1-70B", "It does not fit.", "282 GB")]:
        (folder := tmp_path / model).mkdir()
        for name, content in files_of(model).items():
            (folder / name).write_bytes(content)
        page.get_by_label("Spec, as YAML").fill(SPEC.format(client.upload([*folder.iterdir()], model)["id"]))
        expect(card).to_contain_text(words)
        expect(card).to_contain_text(f"Weights{weights}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_label("Spec, as YAML").fill("trainer: supervised\ndata: builtin:wine")
    expect(card).to_have_count(0)
