//! The product as a user meets it, through the real command.

mod attacks;
mod commands;
mod conditions;
mod defences;
mod docs;
mod explain;
mod gpu;
mod hub;
mod labs;
mod own_data;
mod pages;
mod reading;
mod refusals;
mod reuse;
mod rewrites;
mod sweeps;
mod tables;
mod using;

/// Every kind of job, in a few seconds.
const EVERYTHING: &str = "
    [prefixes.standard]
    lr = 0.1
    max_steps = 200
    [prefixes.adversarial]
    lr = 0.1
    max_steps = 100
    pgd_steps = 2
    radius = 0.2
    [attacks.textbugger]
    threat = 'static'
    [attacks.uat]
    threat = 'static'
    epochs = 1
    rows = 16
    [defences.robust]
    method = 'robust-prefix'
    lr = 0.05
    batch = 32
    [defences.chosen]
    method = 'robust-prefix'
    grid = [0.02, 0.5]
";

const QUICK: &str = "[prefixes.standard]\nlr = 0.1\nmax_steps = 100\n";

const EVERY_ATTACK: &str = "
    [attacks.pwws]
    profile = ['standard', 'paper']
    [attacks.textbugger]
    profile = ['standard', 'paper']
    [attacks.viper]
    table = ['eces', 'names', 'confusables']
    generations = 3
    [attacks.typos]
    rate = 0.5
    [attacks.rewrite]
    [attacks.uat]
    profile = ['standard', 'paper']
    epochs = 1
    rows = 4
    beam = 1
    [attacks.drop]
    method = 'command'
    command = 'python3 drop_words.py'
";

/// A project that holds the program that [`EVERY_ATTACK`] names.
fn with_example_program() -> prefixlab_tests::Project {
    let project = prefixlab_tests::Project::default();
    project.write("drop_words.py", include_str!("../../../examples/drop_words.py"));
    project
}
