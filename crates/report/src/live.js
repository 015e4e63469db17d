// Fetches the page again, and replaces only the sections that have changed, so that the rest keep their place.
const shown = new Map([...document.querySelectorAll("section")].map((section) => [section.id, section.outerHTML]));

async function refresh() {
  const started = performance.now();
  try {
    const answer = await fetch(location.href);
    if (!answer.ok) throw new Error(answer.statusText);
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const section of fresh.querySelectorAll("section")) {
      if (shown.get(section.id) === section.outerHTML) continue;
      shown.set(section.id, section.outerHTML);
      document.getElementById(section.id).replaceWith(section);
    }
    document.getElementById("stale").hidden = true;
  } catch {
    document.getElementById("stale").hidden = false;
  }
  // A large lab is asked less often, so that watching takes little from the work.
  setTimeout(refresh, Math.max(2000, 10 * (performance.now() - started)));
}
setTimeout(refresh, 1500);
