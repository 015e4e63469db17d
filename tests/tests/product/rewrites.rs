use super::QUICK;
use prefixlab_tests::Project;
use prefixlab_tests::http::{Request, Service};
use serde_json::{Value, json};

/// Rewrites by style. Its embeddings set texts with `music music` apart from all others.
fn served_model(request: &Request) -> (String, Vec<u8>) {
    let body: Value = serde_json::from_slice(&request.body).unwrap();
    let answer = if request.line == "POST /v1/embeddings" {
        let vector =
            |text: &Value| if text.as_str().unwrap().contains("music music !") { [0.0, 2.0] } else { [3.0, 0.1] };
        let data = body["input"].as_array().unwrap().iter().enumerate().rev();
        json!({ "data": data.map(|(index, text)| json!({ "index": index, "embedding": vector(text) })).collect::<Value>() })
    } else {
        let (ask, text) = body["messages"][0]["content"].as_str().unwrap().split_once('\n').unwrap();
        let reply = match ask {
            _ if ask.contains("briefly") => "the".into(),
            _ if ask.contains("formally") => format!("not {text}"),
            _ if ask.contains("casually") => format!("{text} music music !"),
            _ if ask.contains("passive") => format!("\n\"awful boring {text}\"\nAnything else?"),
            _ if ask.contains("adverb") => format!("{text} great lovely"),
            _ => text.to_uppercase(),
        };
        json!({ "choices": [{ "message": { "content": reply } }] })
    };
    ("200 OK".into(), answer.to_string().into())
}

#[test]
fn a_served_model_rewrites_each_row_once_and_the_saved_file_replays_the_run() {
    let (mut project, server) = (Project::default(), Service::start(served_model));
    project.variables = vec![("PREFIXLAB_API_KEY", "ours".into()), ("OPENAI_API_KEY", "another's".into())];
    let served = format!("address = '{}/v1/', model = 'm'", server.address);
    let keys = format!("{}\nembeddings = {{ {served} }}", served.replace(", ", "\n"));
    project.sweep(&format!("{QUICK}[attacks.rewrite]\ntest_rows = 20\n{keys}"));
    project.edit("s.toml", "seed = 1", "seed = [1, 2]");
    assert!(project.run().out.contains("each filter rejected"));
    assert_eq!(server.heard().len(), 20 * 10 + 20, "two prefixes share one set of rewrites");
    let with = |header: &str| server.heard().iter().filter(|request| request.headers.contains(header)).count();
    assert_eq!((with("authorization: bearer ours"), with("authorization")), (200, 200), "no key for the embeddings");
    let rejected = project.query("SELECT rejected, count(*) FROM rewrites GROUP BY 1");
    assert_eq!(rejected, json!([[null, 40], ["length", 20], ["meaning", 20], ["negation", 20], ["repeat", 100]]));
    let outcomes = || {
        project.query("SELECT seed, row, text, status, queries FROM predictions WHERE attack = 'rewrite' ORDER BY 1, 2")
    };
    let served_outcomes = outcomes();
    assert!(served_outcomes.to_string().contains("success"));

    let saved = project.expect(0, "candidates s").out;
    project.write("saved.jsonl", &saved);
    project.edit("s.toml", &keys, "path = 'saved.jsonl'");
    project.run();
    assert_eq!((outcomes(), server.heard().len()), (served_outcomes, 220));

    project.write("saved.jsonl", saved.split_once('\n').unwrap().1);
    assert!(project.run().err.contains("saved.jsonl has no line for 1 of 20 rows"));
    assert_eq!(project.query("SELECT DISTINCT rows FROM attack_measures"), json!([[20]]));
}

#[test]
fn a_job_whose_name_is_the_start_of_anothers_can_be_asked_for_its_rewrites() {
    let project = Project::default();
    project.sweep(&format!(
        "{QUICK}[attacks.rewrite]\ntest_rows = 4\n[attacks.rewrite-more]\nmethod = 'rewrite'\ntest_rows = 9"
    ));
    project.run();
    let rows = |job: &str| project.expect(0, &format!("candidates s {job}")).out.lines().count();
    assert_eq!((rows("rewrite:toy/rewrite"), rows("more")), (4, 9));
    assert!(project.expect(2, "candidates s").err.contains("name one of these jobs"));
}

#[test]
fn a_file_of_rewrites_that_does_not_fit_the_data_is_refused_by_line() {
    let project = Project::default();
    project.write_rows("test.jsonl", &[("great".into(), 1), ("awful".into(), 0)]);
    project.sweep(&format!("{QUICK}[attacks.rewrite]\npath = 'r.jsonl'"));
    let line = |id: Value, text: &str| json!({ "id": id, "text": text, "candidates": ["x"] }).to_string();
    for (second, expected) in [
        (line(json!(0), "awful"), "unknown id 0"),
        (line(json!("1"), "great"), "the id 1 is repeated"),
        (line(json!(2), "great"), "`text` is not that of row 2, which is \"awful\""),
        (r#"{"id": 2, "text": "awful"}"#.into(), "missing field `candidates`"),
    ] {
        project.write("r.jsonl", format!("\u{feff}{}\r\n\r\n{second}", line(json!(1), "great")));
        let printed = project.expect(2, "run s.toml");
        assert!(printed.err.contains(&format!("r.jsonl, line 3: {expected}")), "{}", printed.err);
    }
}

#[test]
fn a_server_that_refuses_fails_the_rewriting_with_its_answer() {
    let (project, server) = (Project::default(), Service::start(|_| ("404 Not Found".into(), "no such model".into())));
    project.sweep(&format!("{QUICK}[attacks.rewrite]\naddress = '{}'\nmodel = 'm'", server.address));
    let printed = project.expect(1, "run s.toml --threads 1");
    assert!(printed.err.contains("answered 404 Not Found: no such model; check `address`"), "{}", printed.err);
    assert!(server.heard().iter().all(|request| !request.headers.contains("authorization")));
}

#[test]
fn a_server_with_no_usable_reply_fails_the_job_and_one_on_this_machine_is_never_reached_through_a_proxy() {
    let server = Service::start(|request| {
        let asked = |word: &str| String::from_utf8_lossy(&request.body).contains(word);
        let choice = match () {
            _ if asked("\"max_tokens\"") || asked("temperature") => return ("400 Bad Request".into(), Vec::new()),
            _ if asked("briefly") => json!({ "message": { "content": null } }),
            _ if asked("formally") => json!({ "message": { "content": "<think>The user wants" } }),
            _ if asked("casually") => json!({ "message": { "content": "Sure! Here is the rewritten sentence:" } }),
            _ => json!({ "message": { "content": "the movie was" }, "finish_reason": "length" }),
        };
        ("200 OK".into(), json!({ "choices": [choice] }).to_string().into())
    });
    let (mut project, proxy) = (Project::default(), Service::start(|_| ("404 Not Found".into(), Vec::new())));
    project.variables =
        vec![("http_proxy", proxy.address.clone()), ("no_proxy", String::new()), ("NO_PROXY", String::new())];
    project.sweep(&format!("{QUICK}[attacks.rewrite]\ntest_rows = 2\naddress = '{}'\nmodel = 'm'", server.address));
    let printed = project.expect(1, "run s.toml --threads 1");
    assert!(printed.err.contains("20 of 20 replies") && proxy.heard().is_empty(), "{}", printed.err);
}

#[test]
fn a_busy_server_is_asked_again_until_the_tries_run_out() {
    // Without the header, the pauses would add up to a minute.
    let (project, server) =
        (Project::default(), Service::start(|_| ("429 Too Many Requests\r\nRetry-After: 0".into(), Vec::new())));
    project.sweep(&format!("{QUICK}[attacks.rewrite]\ntest_rows = 1\naddress = '{}'\nmodel = 'm'", server.address));
    let printed = project.expect(1, "run s.toml --threads 1");
    let most_tries =
        itertools::Itertools::counts_by(server.heard().into_iter(), |request| request.body).into_values().max();
    assert!(printed.err.contains("answered 429") && most_tries == Some(5), "{}", printed.err);
}
