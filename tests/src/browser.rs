//! Headless Chromium, driven over WebDriver.

use crate::{Process, Project, needs_program, wait_until};
use serde_json::{Value, json};

pub struct Browser {
    client: reqwest::blocking::Client,
    session: String,
    _driver: Process,
}

impl Browser {
    /// `None`, and the test is skipped, where Chromium is not installed.
    pub fn open(project: &Project) -> Option<Browser> {
        let (chromium, driver) = (needs_program("chromium")?, needs_program("chromedriver")?);
        let driver = project.spawn(project.program(driver).arg("--port=0"));
        driver.wait_for("successfully on port");
        let port: String =
            driver.log().split("successfully on port ").nth(1)?.chars().take_while(char::is_ascii_digit).collect();
        let quiet = [
            "headless",
            "disable-gpu",
            "disable-quic",
            "no-first-run",
            "disable-background-networking",
            "disable-component-update",
            "disable-sync",
        ];
        // SAFETY: it has no preconditions.
        let as_root = (unsafe { libc::geteuid() } == 0).then_some("no-sandbox");
        let flags: Vec<_> = quiet.into_iter().chain(as_root).map(|flag| format!("--{flag}")).collect();
        let client = reqwest::blocking::Client::builder().no_proxy().timeout(crate::PATIENCE).build().unwrap();
        let mut browser = Browser { client, session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let wishes = json!({ "goog:chromeOptions": { "binary": chromium, "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wishes } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        Some(browser)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let answer = self.client.post(format!("{}{path}", self.session)).json(&body).send().unwrap();
        assert!(answer.status().is_success(), "{path}: {}", answer.text().unwrap());
        answer.json::<Value>().unwrap()["value"].take()
    }

    pub fn go(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn count(&self, selector: &str) -> u64 {
        self.value(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    /// What a person can see.
    pub fn text(&self) -> String {
        self.value("document.body.innerText").as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_until(&format!("the page says {text:?}"), || self.text().contains(text));
    }

    pub fn click(&self, selector: &str) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/click"), json!({}));
    }

    /// The page fits a phone and a desktop, has run no stranger's script, and has asked for nothing from outside.
    #[track_caller]
    pub fn assert_sound(&self) {
        for width in [375, 1280] {
            let screen = json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
            self.post("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen }));
            assert_eq!(self.value("document.documentElement.scrollWidth <= innerWidth"), true, "at {width}");
        }
        assert_eq!(self.count("main script, main img, parsererror"), 0);
        let outside = "performance.getEntriesByType('resource').map(it => it.name).filter(name => !name.startsWith(location.origin))";
        assert_eq!((self.value(outside), self.post("/se/log", json!({ "type": "browser" }))), (json!([]), json!([])));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).send();
    }
}
