//! What only a browser shows: entries, focus and layout.

use anyhow::Result;

use crate::browser::Browser;
use crate::serve::{ask, gated, serve};
use crate::{Workdir, assert_says};

const ENTER: char = '\u{e007}';

#[test]
#[ignore = "needs chromedriver"]
fn entries_outlive_enter_an_error_and_other_buttons() -> Result<()> {
    let dir = Workdir::new("")?;
    let (_server, url) = serve(&dir)?;
    let browser = Browser::start(&dir.path("profile"))?;
    browser.open(&url.replace("/?", "/compose?"))?;
    browser.click("#cipher summary")?;
    browser.click("[name='cipher.backend'][value=ring]")?;
    for (field, entry) in [
        ("title", "Größe"),
        ("repeat", "3"),
        ("duration", "20 ms"),
        ("warmup", "0s"),
        ("setup", "soft"),
        ("env", "export CAP=\"~0x2\""),
        ("cipher.size", &format!("huge{ENTER}")),
    ] {
        browser.fill(&format!("[name='{field}']"), entry)?;
    }
    browser.see("[name=plan]", "title = \"Größe\"\nrepeat = 3\nduration = \"20ms\"\nwarmup = \"0s\"")?;
    browser.click("button[value=cipher]")?;
    browser.see("#message", "\"huge\" is not a size")?;
    browser.click("#start")?;
    browser.see("#message", "Add or clear the entries for a setup and a test of cipher")?;
    browser.click("#add-setup")?;
    browser.see("[name=plan]", "CAP = \"~0x2\"")?;
    assert_eq!(browser.property("[name='cipher.size']", "value")?, "huge");
    browser.fill("[name='cipher.size']", "64")?;
    browser.click("button[value=cipher]")?;
    browser.see("[name=plan]", "backend = [\"ring\"], size = [\"64\"]")
}

#[test]
#[ignore = "needs chromedriver"]
fn a_run_in_any_script_is_followed_to_its_end_without_disturbing_the_reader() -> Result<()> {
    let dir = Workdir::new("")?;
    let (_server, url) = serve(&dir)?;
    let plan =
        gated().replace("setup.card", "setup.'加速'").replace("[10, 20]", "[10, 11, 20]").replace("higher", "lower");
    ask(&url, "/compose", &[("do", "start"), ("plan", &format!("title = 'Größe 試験'{plan}"))])?;
    let browser = Browser::start(&dir.path("profile"))?;
    browser.open(&url)?;
    browser.see("#runs a", "größe-試験")?;
    browser.click("#runs a")?;
    browser.see("#counts", "4 done, 2 waiting")?;
    browser.fits("follow")?;
    browser.click("#findings summary")?;
    dir.write("go", "")?;
    browser.see("#state", "Finished")?;
    browser.see("#findings", "in 3 cases")?;
    assert_eq!(browser.property("#findings details", "open")?, false);
    assert_eq!(browser.evaluate("document.activeElement.tagName")?, "SUMMARY");

    browser.click("#report")?;
    browser.see("figcaption", "[1] 加速")?;
    browser.fits("lettering")?;
    browser.click("header a[href^='/run?']")?;
    browser.see("#state", "Finished")?;
    assert_says(&dir.read("runs/größe-試験/results.csv"), "加速,mine");
    Ok(())
}
