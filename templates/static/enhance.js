// Progressive enhancement: every page works without JavaScript.
"use strict";

const forEachElement = (selector, callback) => document.querySelectorAll(selector).forEach(callback);

// <select data-submit="ID"> submits its form with that button on change. Arrow keys change a closed
// select one option at a time, so keyboard input shows the button again instead (WCAG 3.2.2).
forEachElement("select[data-submit]", (select) => {
  const button = document.getElementById(select.dataset.submit);
  button.hidden = true;
  select.addEventListener("keydown", (event) => {
    if (event.key !== "Tab" && event.key !== "Shift") button.hidden = false;
  });
  select.addEventListener("change", () => button.hidden && select.form.requestSubmit(button));
});

forEachElement("form[data-confirm]", (form) =>
  form.addEventListener("submit", (event) => confirm(form.dataset.confirm) || event.preventDefault()),
);

forEachElement("[data-copy]", (button) => {
  const label = button.querySelector("span");
  button.hidden = !navigator.clipboard;
  // The accessible name must contain the visible text (WCAG 2.5.3).
  const setLabel = (text) => {
    button.ariaLabel = button.ariaLabel.replace(label.textContent, text);
    label.textContent = text;
  };
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.parentElement.querySelector("code").textContent);
    setLabel("Copied");
    setTimeout(() => setLabel("Copy"), 2000);
  });
});

// On a narrow viewport the navigation scrolls horizontally, so centre the current link.
forEachElement(".side nav [aria-current]", (link) => {
  link.parentElement.scrollLeft = link.offsetLeft - (link.parentElement.clientWidth - link.offsetWidth) / 2;
});
