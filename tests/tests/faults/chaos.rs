use super::*;
use prefixlab_core::random::stream;
use prefixlab_tests::{children, proxy::Proxy, signal};
use rand::RngExt;
use std::time::{Duration, Instant};

const FAULTS: usize = 60;
const OPTIONS: &str = "--lease 1 --attempts 100 --checkpoint-every 0.1";
const TABLES: &str = "
    [prefixes.standard]
    max_steps = 4000
    eval_every = 200
    dropout = true
    lr = [0.03, 0.1]
    [prefixes.adversarial]
    max_steps = 2000
    eval_every = 200
    pgd_steps = 2
    radius = 0.2
    [attacks.textbugger]
    [attacks.uat]
    epochs = 1
    rows = 16
    [defences.robust-prefix]
    grid = [0.05]
";

enum Mend {
    Continue(u32),
    Heal(usize),
}

#[test]
fn a_fleet_in_chaos_ends_with_the_results_of_a_quiet_run() {
    let project = Project::default();
    project.sweep(TABLES);
    let mut server = project.serve(OPTIONS);
    project.expect(0, "submit s.toml");
    let links = [(); 3].map(|()| Proxy::to(project.access()));
    let mut workers = links.each_ref().map(|link| project.remote_worker(&link.access));
    project.wait_for_row("SELECT 1 FROM logs");

    let (mut random, mut pending) = (stream(1, "chaos", &[]), Vec::new());
    let mend = |what: &Mend, server: &Process, workers: &[Process]| match *what {
        // An id that is no longer one of ours may have gone to a stranger.
        Mend::Continue(id) if id == server.id() || workers.iter().any(|worker| children(worker.id()).contains(&id)) => {
            signal(id, libc::SIGCONT)
        }
        Mend::Continue(_) => {}
        Mend::Heal(link) => links[link].set_cut(false),
    };
    for _ in 0..FAULTS {
        std::thread::sleep(Duration::from_millis(random.random_range(50..400)));
        pending.extract_if(.., |(due, _)| *due < Instant::now()).for_each(|(_, what)| mend(&what, &server, &workers));
        let (index, due) =
            (random.random_range(0..3), Instant::now() + Duration::from_millis(random.random_range(100..2000)));
        match random.random_range(0..10) {
            0 => {
                drop(server);
                server = project.serve(OPTIONS);
            }
            1 => {
                signal(server.id(), libc::SIGSTOP);
                pending.push((due, Mend::Continue(server.id())));
            }
            2 | 3 => signal(workers[index].worker(), libc::SIGKILL),
            4 | 5 => workers[index] = project.remote_worker(&links[index].access),
            6 | 7 => {
                let id = workers[index].worker();
                signal(id, libc::SIGSTOP);
                pending.push((due, Mend::Continue(id)));
            }
            _ => {
                links[index].set_cut(true);
                pending.push((due, Mend::Heal(index)));
            }
        }
    }
    pending.iter().for_each(|(_, what)| mend(what, &server, &workers));
    assert!(project.value("SELECT count(*) FROM results").as_u64().unwrap() < 18, "every fault struck a running sweep");

    project.expect(0, "status s --watch");
    assert_eq!(project.findings(), quiet_findings(TABLES));
    assert_no_lost_work_is_counted(&project);
    assert!(project.value("SELECT count(*) FROM timings WHERE state = 'lost'").as_u64().unwrap() >= 5);
    assert_eq!(project.value("PRAGMA integrity_check"), "ok");
}
