use prefixlab_core::digest::Digest;
use prefixlab_core::task::{Answer, PromptFormat};
use prefixlab_models::tiny::{self, Tiny};
use prefixlab_models::{Config, LocalModel, MARKER, PrefixFile, Prompter, Tokenizer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::{fs, sync::LazyLock};

static MODEL: LazyLock<(Config, Tokenizer)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    Tiny { positions: 1024, ..Tiny::default() }.write(folder.path()).unwrap();
    let config = Config::read(&folder.path().join("config.json")).unwrap();
    let tokenizer = Tokenizer::read(&folder.path().join("tokenizer.json"), &config).unwrap();
    (config, tokenizer)
});

fn task(template: &str, labels: [&str; 2]) -> PromptFormat {
    PromptFormat {
        template: template.to_string().try_into().unwrap(),
        labels: labels.map(String::from).into(),
        max_tokens: None,
    }
}

#[test]
fn only_the_text_is_cut_and_only_past_the_last_position() {
    let (tokenizer, task) = (&MODEL.1, task(tiny::TEMPLATE, tiny::LABELS));
    let encoder = Prompter::new(tokenizer, &task, 10, Answer::Marker).unwrap();
    let ending = [tokenizer.encode(" is this negative or positive ?").unwrap(), vec![MARKER]].concat();
    for positions in [1023, 1024, 1025] {
        let words = positions - 10 - 3 - ending.len();
        let input = encoder.encode(&"movie ".repeat(words), &[], &[1, 2, 3]).unwrap();
        assert_eq!((10 + input.ids.len(), input.cut), (positions.min(1024), positions > 1024));
        assert!(input.ids.starts_with(&[1, 2, 3]) && input.ids.ends_with(&ending));
        let kept = words - usize::from(input.cut);
        assert_eq!((input.is_text.iter().filter(|&&is| is).count(), input.kept_bytes), (kept, kept * 6 - 1));
    }
}

#[test]
fn a_pair_loses_tokens_from_its_longer_text() {
    let task = task("{premise} or {hypothesis} ?", tiny::LABELS);
    let encoder = Prompter::new(&MODEL.1, &task, 10, Answer::LastToken).unwrap();
    let input = encoder.encode("quite lovely", &["story ".repeat(2000)], &[]).unwrap();
    assert_eq!(MODEL.1.decode(&input.ids).unwrap(), format!("{} or quite lovely ?", " story".repeat(1010)));
    assert_eq!(input.kept_bytes, "quite lovely".len());
}

#[test]
fn text_that_spells_a_special_token_is_plain_text() {
    let ids = MODEL.1.encode("<|endoftext|>").unwrap();
    assert!(ids.len() > 1 && !ids.contains(&MODEL.0.end_of_text));
}

#[test]
fn triggers_may_not_hold_special_tokens_or_banned_words() {
    let allowed = MODEL.1.tokens_except(&["Positive".into(), "movie".into()], false).unwrap();
    let id = |word| MODEL.1.encode(word).unwrap()[0];
    assert!([id(" positive"), id(" movie"), MODEL.0.end_of_text].iter().all(|id| !allowed.contains(id)));
    assert!(allowed.contains(&id(" story")));
}

#[test]
fn labels_that_start_alike_leave_room_for_all_their_tokens() {
    let task = task(tiny::TEMPLATE, ["really awful", "really quite great"]);
    let encoder = Prompter::new(&MODEL.1, &task, 10, Answer::Marker).unwrap();
    assert!(prefixlab_models::start_alike(&encoder.labels));
    assert_eq!(encoder.encode(&"movie ".repeat(2000), &[], &[]).unwrap().ids.len(), 1024 - 10 - 3);
}

#[test]
fn a_start_token_comes_before_the_trigger() {
    let folder = tempfile::tempdir().unwrap();
    Tiny { architecture: "llama", ..Tiny::default() }.write(folder.path()).unwrap();
    let config = Config::read(&folder.path().join("config.json")).unwrap();
    let (tokenizer, task) =
        (Tokenizer::read(&folder.path().join("tokenizer.json"), &config).unwrap(), task(tiny::TEMPLATE, tiny::LABELS));
    let input = Prompter::new(&tokenizer, &task, 10, Answer::Marker)
        .unwrap()
        .encode(&"movie ".repeat(200), &[], &[7, 8])
        .unwrap();
    assert_eq!((&input.ids[..3], input.trigger, input.ids.len()), (&[config.end_of_text, 7, 8][..], 1..3, 128 - 10));
}

#[test]
fn a_folder_that_is_not_a_whole_model_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = |file: &str, damage: fn(Vec<u8>) -> Vec<u8>| {
        Tiny::default().write(&folder.path().join("model")).unwrap();
        let path = folder.path().join("model").join(file);
        fs::write(&path, damage(fs::read(&path).unwrap())).unwrap();
        format!("{:#}", LocalModel::open("model", folder.path(), true).err().unwrap())
    };
    fn replace(bytes: Vec<u8>, from: &str, to: &str) -> Vec<u8> {
        String::from_utf8(bytes).unwrap().replace(from, to).into()
    }
    assert!(
        refusal("config.json", |bytes| replace(bytes, "gpt2", "bert"))
            .contains("`bert` is not supported; use one of gpt2, llama")
    );
    assert!(
        refusal("config.json", |bytes| replace(bytes, "\"n_layer\":3", "\"n_layer\":4"))
            .contains("`h.3.ln_1.bias` is missing")
    );
    assert!(
        refusal("config.json", |bytes| replace(bytes, "\"n_head\":2", "\"n_head\":0"))
            .contains("cannot be those of a model")
    );
    assert!(
        refusal("model.safetensors", |bytes| bytes[..bytes.len() / 2].into()).contains("not a whole safetensors file")
    );
    assert!(refusal("tokenizer.json", |_| b"{}".into()).contains("not a tokenizer"));
}

#[test]
fn a_sentencepiece_tokenizer_gives_the_ids_that_transformers_does() {
    let folder = tempfile::tempdir().unwrap();
    Tiny { architecture: "llama", ..Tiny::default() }.write(folder.path()).unwrap();
    let (path, config) =
        (folder.path().join("tokenizer.json"), Config::read(&folder.path().join("config.json")).unwrap());
    fs::write(&path, include_str!("files/sentencepiece.json")).unwrap();
    fs::write(&path, LocalModel::open(".", folder.path(), true).unwrap().tokenizer_file).unwrap();
    let (tokenizer, task) = (Tokenizer::read(&path, &config).unwrap(), task("{text}?", ["a", "b"]));
    let prompter = Prompter::new(&tokenizer, &task, 10, Answer::LastToken).unwrap();
    // From `AutoTokenizer` in transformers 5.27, on the same file.
    assert_eq!(prompter.encode("a  bab b", &[], &[]).unwrap().ids, [1, 7, 3, 8, 10, 8, 6]);
    assert_eq!(prompter.labels, [[7], [8]]);
}

#[test]
fn a_tensor_or_a_setting_that_changes_the_logits_is_never_passed_over() {
    use prefixlab_models::tensor_file::{self, Array};
    let folder = tempfile::tempdir().unwrap();
    let with = |name: &str, change: f32| {
        Tiny::default().write(folder.path()).unwrap();
        let path = folder.path().join("model.safetensors");
        let (mut arrays, _) = tensor_file::read::<()>(&fs::read(&path).unwrap()).unwrap();
        let (_, Array { shape, values }) = arrays.iter().find(|it| it.0.ends_with("wte.weight")).unwrap();
        let copy = Array { shape: shape.clone(), values: values.iter().map(|value| value + change).collect() };
        arrays.insert(name.into(), copy);
        fs::write(path, tensor_file::write(&arrays, &()).unwrap()).unwrap();
        LocalModel::open(".", folder.path(), true).err().map(|error| format!("{error:#}"))
    };
    assert_eq!([with("lm_head.weight", 0.0), with("h.0.attn.bias", 1.0)], [None, None]);
    assert!(with("lm_head.weight", 1.0).unwrap().contains("`tie_word_embeddings`"));
    assert!(with("score.weight", 0.0).unwrap().contains("`score.weight` is no part"));

    fs::write(folder.path().join("adapter_config.json"), r#"{"task_type": "SEQ_CLS"}"#).unwrap();
    assert!(prefixlab_models::adapter::tensor_file(folder.path()).unwrap_err().to_string().contains("SEQ_CLS"));

    Tiny { architecture: "llama", ..Tiny::default() }.write(folder.path()).unwrap();
    let path = folder.path().join("config.json");
    let mut json: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    json["rope_parameters"] = serde_json::json!({ "rope_type": "linear", "factor": 2.0 });
    json["rope_scaling"] = serde_json::json!({ "type": "linear", "factor": 4.0 });
    fs::write(&path, json.to_string()).unwrap();
    assert_eq!(Config::read(&path).unwrap().rotary_rates[0], 0.25);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_fits_and_is_cut_between_characters(piece in "\\PC{0,20}", times in 0usize..100) {
        let (task, text) = (task(tiny::TEMPLATE, tiny::LABELS), piece.repeat(times));
        let input = Prompter::new(&MODEL.1, &task, 10, Answer::Marker).unwrap().encode(&text, &[], &[]).unwrap();
        prop_assert!(input.ids.len() <= 1014 && text.trim().is_char_boundary(input.kept_bytes));
        prop_assert_eq!(input.cut, input.kept_bytes < text.trim().len());
    }

    #[test]
    fn a_prefix_file_with_a_damaged_header_is_refused_or_read_whole(place in 0usize..200, byte: u8) {
        let (config, weights) = (&MODEL.0, Digest::of(b""));
        let prefix = PrefixFile { length: 2, values: vec![0.5; 2 * config.prefix_width()], answer: Answer::LastToken };
        let mut bytes = prefix.to_bytes(weights).unwrap();
        bytes[place] = byte;
        if let Ok(read) = PrefixFile::parse(&bytes, config, weights) {
            prop_assert_eq!(read.values.len(), prefix.values.len());
        }
    }
}
