use super::QUICK;
use prefixlab_tests::Project;
use serde_json::{Value, json};

fn run(tables: &str) -> Project {
    let project = Project::default();
    project.write("strip_repeats.py", include_str!("../../../examples/strip_repeats.py"));
    project.sweep(&format!("{QUICK}{tables}"));
    project.run();
    project
}

fn rows_of(project: &Project, defence: &str, attack: &str) -> Value {
    let rows = project.query(&format!("SELECT row, predicted, text, status, queries FROM predictions WHERE defence = '{defence}' AND attack = '{attack}' ORDER BY row"));
    assert_ne!(rows, json!([]));
    rows
}

#[test]
fn every_family_gets_its_jobs_and_meets_the_attack_that_knows_it() {
    let project = run("
        [attacks.textbugger]
        test_rows = 30
        [attacks.replayed]
        method = 'textbugger'
        test_rows = 30
        threat = 'static'
        [defences.spellcheck]
        [defences.encodings]
        [defences.recommended]
        [defences.augmentation]
        attack = 'textbugger'
        rows = 40
        [defences.fixed-robust-prefix]
        lr = 0.05
        [defences.robust]
        method = 'robust-prefix'
        choose = 'per-attack'
        grid = [0.05]
        [defences.both]
        stack = ['spellcheck', 'robust']
        [defences.own]
        method = 'command'
        command = 'python3 strip_repeats.py'
    ");
    let threats = project.query("SELECT attack, threat, count(*) FROM results WHERE attack <> 'clean' GROUP BY 1, 2");
    assert_eq!(threats, json!([["replayed", "static", 9], ["textbugger", "adaptive", 9]]));
    let flattered = "SELECT defence FROM results a JOIN results s USING (defence)
        WHERE (a.attack, s.attack) = ('textbugger', 'replayed') AND a.correct > s.correct";
    assert_eq!(project.query(flattered), json!([]));
    let replayed = |defence| {
        project
            .value(&format!("SELECT correct FROM results WHERE attack = 'replayed' AND defence = '{defence}'"))
            .as_i64()
    };
    assert!(replayed("spellcheck") > replayed("none") && replayed("both") > replayed("none"));
    assert_eq!(
        rows_of(&project, "own", "textbugger"),
        rows_of(&project, "none", "textbugger"),
        "it changes none of these texts"
    );
    assert_eq!(project.query("SELECT count(*) FROM timings WHERE kind = 'train'"), json!([[3]]));

    let by_hand = "SELECT defence, count(*), sum(right) FROM (
        SELECT defence, min(predicted = label) AS right FROM predictions GROUP BY defence, row HAVING count(*) = 3) GROUP BY 1 ORDER BY 1";
    assert_eq!(project.query("SELECT defence, rows, correct FROM worst_cases ORDER BY 1"), project.query(by_hand));
    let grid = project.expect(0, "results").out;
    assert!(["worst case", "adaptive", "static"].iter().all(|part| grid.contains(part)), "{grid}");

    let predicted = project.expect(0, "predict test.jsonl --defence recommended").out;
    let labels = predicted.lines().map(|line| json!([serde_json::from_str::<Value>(line).unwrap()["label"]]));
    assert_eq!(
        labels.collect::<Value>(),
        project
            .query("SELECT predicted FROM predictions WHERE defence = 'recommended' AND attack = 'clean' ORDER BY row")
    );
}

#[test]
fn a_step_size_that_makes_a_coin_toss_for_one_attack_is_shown_as_useless_there_alone() {
    let project = run("
        [attacks.textbugger]
        threat = 'static'
        [attacks.harmless]
        method = 'file'
        path = 'test.jsonl'
        dev_path = 'dev.jsonl'
        [defences.robust-prefix]
        choose = 'per-attack'
        grid = [1]
    ");
    let chosen =
        project.query("SELECT attack, settings ->> '$.defence.lr', clean_accuracy < 0.6 FROM results WHERE defence <> 'none' ORDER BY 1");
    assert_eq!(chosen, json!([["clean", 0.0, 0], ["harmless", 0.0, 0], ["textbugger", 1.0, 1]]));
    for (attack, is_useless) in [("textbugger", true), ("harmless", false)] {
        let grid = project.expect(0, &format!("results --attack {attack}")).out;
        let line = grid.lines().find(|line| line.contains("robust-prefix")).unwrap();
        assert_eq!(line.contains("useless"), is_useless, "{grid}");
    }
    let grid = project.expect(0, "results").out;
    let line = grid.lines().find(|line| line.contains("robust-prefix")).unwrap();
    assert_eq!(line.matches("useless").count(), 2, "the worst case rests on it too: {grid}");
}

#[test]
fn a_text_that_a_defence_makes_too_long_counts_as_cut() {
    let project = Project::default();
    let pad = "import json, sys\nfor line in sys.stdin:\n    \
        print(json.dumps({'texts': [text + ' the' * 200 for text in json.loads(line)['texts']]}), flush=True)";
    project.write("pad.py", pad);
    project.sweep(&format!("{QUICK}[defences.pad]\nmethod = 'command'\ncommand = 'python3 pad.py'"));
    project.run();
    let cut = project.query("SELECT defence, sum(cut) FROM predictions GROUP BY 1 ORDER BY 1");
    assert_eq!(cut, json!([["none", 0], ["pad", 150]]));
}

#[test]
fn a_defence_that_answers_at_random_is_shown_as_useless() {
    let project = Project::default();
    let coin = "import json, random, sys\nrandom.seed(1)\npool = [json.loads(line)['text'] for line in open('train.jsonl')]\n\
        for line in sys.stdin:\n    print(json.dumps({'texts': [random.choice(pool) for _ in json.loads(line)['texts']]}), flush=True)";
    project.write("coin.py", coin);
    project.sweep(&format!(
        "{QUICK}[attacks.textbugger]\nthreat = 'static'\n[defences.spellcheck]\n\
         [defences.coin]\nmethod = 'command'\ncommand = 'python3 coin.py'\nfiles = ['train.jsonl']"
    ));
    let grid = project.run().out;
    let line = |name| grid.lines().find(|line| line.contains(name)).unwrap();
    assert!(line("coin").contains("useless") && !line("spellcheck").contains("useless"), "{grid}");
    assert!(project.expect(0, "results --defence coin").out.contains("useless"));

    // The rule is the same for a prefix that is at chance itself.
    project.edit("s.toml", "lr = 0.1", "lr = 1e-9");
    project.run();
    let grid = project.expect(0, "results").out;
    assert_eq!(
        grid.lines().filter(|line| line.starts_with("standard") && line.contains("useless")).count(),
        3,
        "{grid}"
    );
}

#[test]
fn a_program_may_vote_and_one_that_draws_at_random_is_found_out() {
    let project = Project::default();
    project.write("vote.py", include_str!("../../../examples/vote.py"));
    let contrary = "import json, sys\nfor line in sys.stdin:\n    \
        print(json.dumps({'queries': json.loads(line)['texts']}), flush=True)\n    \
        print(json.dumps({'probabilities': [p[::-1] for p in json.loads(input())['probabilities']]}), flush=True)";
    project.write("contrary.py", contrary);
    let defence = |name| format!("[defences.{name}]\nmethod = 'command'\ncommand = 'python3 {name}.py'\n");
    let defences = defence("vote") + &defence("contrary");
    project.sweep(&format!("{QUICK}[attacks.textbugger]\ntest_rows = 8\nmax_queries = 12\n{defences}"));
    project.run();
    let correct =
        |name| project.value(&format!("SELECT correct FROM results WHERE (attack, defence) = ('clean', '{name}')"));
    assert_eq!(correct("contrary"), 150 - correct("none").as_i64().unwrap());
    let ninths = "SELECT max(abs(9 * confidence - round(9 * confidence))) < 1e-5, min(confidence) < 1 FROM predictions WHERE defence = 'vote'";
    assert_eq!(project.query(ninths), json!([[1, 1]]), "every verdict is one vote's, and none a mean");
    let warned = "SELECT DISTINCT job LIKE '%/vote' FROM logs WHERE warning AND text LIKE '%answers at random%'";
    assert_eq!(project.query(warned), json!([[1]]));

    for (tables, expected) in [
        ("[defences.a]\nstack = ['vote', 'verify']", "trying every text proves nothing"),
        ("[defences.robust-prefix]\nlr = 0.1\n[defences.a]\nstack = ['vote', 'robust-prefix']", "can only give texts"),
    ] {
        project.sweep(&format!("{QUICK}{defences}{tables}"));
        assert!(project.expect(1, "run s.toml --threads 1").err.contains(expected), "{expected}");
    }
    project.sweep(&format!("{QUICK}{defences}"));
    project.edit("contrary.py", "p[::-1]", "[-1, 2]");
    assert!(project.expect(1, "run s.toml --threads 1").err.contains("none below 0"));
}

#[test]
fn a_threat_changes_neither_rows_nor_budget_and_an_adaptive_trigger_is_seen_as_text() {
    let project = run("
        [attacks.textbugger]
        threat = ['static', 'adaptive', 'query']
        [attacks.uat]
        threat = ['static', 'adaptive']
        epochs = 1
        rows = 8
        [defences.crop]
        rare = 0
    ");
    let terms = "SELECT DISTINCT rows, settings ->> '$.attack.max_queries' FROM results";
    assert_eq!(project.query(terms), json!([[150, null]]));
    let unseen = "SELECT count(*) > 0, sum(instr(defended_text, trim(trigger_text)) = 0 OR defended_text IS NULL)
        FROM predictions WHERE attack = 'uat' AND defence = 'crop'";
    assert_eq!(project.query(unseen), json!([[1, 0]]));
    let correct = |threat| {
        project
            .value(&format!(
                "SELECT correct FROM results WHERE (attack, defence, threat) = ('uat', 'crop', '{threat}')"
            ))
            .as_i64()
    };
    assert!(correct("adaptive") < correct("static"), "{:?}", ["adaptive", "static"].map(correct));
    assert_eq!(project.query("SELECT DISTINCT threat FROM worst_cases ORDER BY 1"), json!([["adaptive"], ["static"]]));
}

#[test]
fn no_attack_succeeds_inside_a_certificate() {
    let project = run("
        [attacks.pwws]
        [attacks.textbugger]
        [defences.verify]
        [defences.certain]
        stack = ['encodings', 'verify']
    ");
    let inside =
        "SELECT count(*) FILTER (WHERE c.verdict = 'robust'), count(*) FILTER (WHERE c.verdict = 'counterexample') > 0
        FROM certificates c JOIN predictions p USING (row, defence)
        WHERE defence = 'none' AND p.attack = 'pwws' AND p.status = 'success' AND json_array_length(p.edits) = 1";
    assert_eq!(project.query(inside), json!([[0, 1]]));
    let certified = "SELECT c.defence, c.changes, count(*) > 0, min(p.predicted = p.label) FROM certificates c JOIN predictions p USING (row, defence)
        WHERE verdict = 'robust' AND p.attack = 'clean' GROUP BY 1 ORDER BY 1";
    assert_eq!(project.query(certified), json!([["certain", "typos", 1, 1], ["none", "synonyms", 1, 1]]));
    let grid = project.expect(0, "results --format markdown").out;
    assert!(grid.contains("certified (1 synonym)"), "{grid}");
}

#[test]
fn adaptive_attacks_on_a_robust_prefix_and_its_controls() {
    let project = run("
        [attacks.replayed]
        method = 'textbugger'
        threat = 'static'
        test_rows = 32
        [attacks.queried]
        method = 'textbugger'
        threat = 'query'
        test_rows = 8
        max_queries = 30
        [attacks.adapted]
        method = 'textbugger'
        test_rows = 32
        [defences.off]
        method = 'robust-prefix'
        lr = 0
        [defences.robust]
        method = 'robust-prefix'
        lr = 0.05
        steps = 3
        batch = 16
        controls = true
    ");
    assert_eq!(rows_of(&project, "off", "queried"), rows_of(&project, "none", "queried"));
    let levels =
        project.query("SELECT attack, threat, rows FROM results WHERE defence = 'robust' AND attack <> 'clean'");
    assert_eq!(levels, json!([["replayed", "static", 32], ["queried", "query", 8], ["adapted", "adaptive", 32]]));
    assert_eq!(rows_of(&project, "off", "adapted"), rows_of(&project, "none", "adapted"));
    let correct = |attack| {
        project.value(&format!("SELECT correct FROM results WHERE defence = 'robust' AND attack = '{attack}'")).as_i64()
    };
    assert!(correct("adapted") < correct("replayed"), "{:?}", ["adapted", "replayed"].map(correct));
    let controls =
        project.query("SELECT control, count(*) FROM controls WHERE attack = 'replayed' GROUP BY 1 ORDER BY 1");
    assert_eq!(
        controls,
        json!([["mixed", 3], ["random-offset", 5], ["random-subspace", 5], ["shuffled", 5], ["size", 4]])
    );
    assert!(project.expect(0, "results --controls").out.contains("Under replayed"));
}

#[test]
fn controls_keep_sweeps_and_attack_variants_apart_and_always_meet_their_clean_rows() {
    let project = run("
        [attacks.typos]
        rate = [0.5, 1]
        [defences.robust]
        method = 'robust-prefix'
        lr = 0.05
        steps = 1
        controls = true
    ");
    project.edit("s.toml", "seed = 1", "name = 'again'");
    project.run();
    let table = project.expect(0, "results --controls --attack typos").out;
    for (sweep, attack) in itertools::iproduct!(["s", "again"], ["clean", "typos rate=0.5", "typos rate=1"]) {
        let start = format!("{sweep}, model, toy, standard + robust ");
        let is_own = |line: &&str| line.strip_prefix(&start).is_some_and(|rest| rest.trim_start().starts_with(attack));
        assert_eq!(table.lines().filter(is_own).count(), 1, "{sweep}, {attack}:\n{table}");
    }
}

#[test]
fn an_attack_takes_its_own_counts_of_dev_and_test_rows_and_a_table_may_exclude_itself() {
    let project = run("
        [attacks.textbugger]
        test_rows = 20
        dev_rows = 6
        [attacks.pwws]
        only = { attack = 'textbugger' }
        [defences.robust-prefix]
        grid = [0.05]
        [defences.never]
        method = 'robust-prefix'
        only = { defence = 'none' }
    ");
    let sizes = |view| project.query(&format!("SELECT DISTINCT attack, rows FROM {view} WHERE attack <> 'clean'"));
    assert_eq!((sizes("results"), sizes("step_sizes")), (json!([["textbugger", 20]]), json!([["textbugger", 6]])));
    assert_eq!(project.query("SELECT DISTINCT defence FROM results"), json!([["none"], ["robust-prefix"]]));
}

#[test]
fn augmentation_adds_the_successes_on_training_rows_and_nothing_else() {
    let project = run("[defences.augmentation]\nattack = 'typos'\nrows = 10");
    assert!(project.expect(0, "logs s augment:").out.contains("40 rows were added to the 200 training rows"));
    let project = run("[attacks.textbugger]\n[defences.augmentation]\nattack = 'textbugger'");
    project.edit("s.toml", "test = 'test.jsonl'", "test = 'train.jsonl'");
    project.run();
    let successes = project.value("SELECT successes FROM attack_measures WHERE defence = 'none'");
    assert!(
        successes != 0 && project.expect(0, "logs s augment:").out.contains(&format!("{successes} rows were added"))
    );
}

#[test]
fn a_stack_that_cannot_work_is_refused() {
    let project = Project::default();
    for (tables, expected) in [
        ("[defences.a]\nstack = ['spelcheck']", "`spelcheck` is no defence of this sweep"),
        ("[defences.a]\nstack = ['a']", "is a stack itself"),
        ("[defences.a]\nstack = ['robust-prefix', 'verify']", "has no certificate"),
        ("[attacks.typos]\nthreat = 'adaptive'", "cannot adapt"),
        ("[attacks.pwws]\nthreat = 'transfer'", "write \"static\" or \"adaptive\" or \"query\""),
        ("[defences.a]\nstack = ['crop', 'robust-prefix']", "several views of a text"),
        ("[defences.spellcheck]\nwords = 'dev.jsonl'", "dev.jsonl, line 1: expected a word"),
    ] {
        project.sweep(&format!("{QUICK}{tables}"));
        let error = project.expect(2, "run s.toml").err;
        assert!(error.contains(expected), "{error}");
    }
}
