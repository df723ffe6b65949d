import fc from "fast-check";
import { expect, it } from "vitest";
import { stringify } from "yaml";
import { kubernetesOf } from "../../src/platform/config/csi.ts";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { engine } from "../../src/platform/native/engine.ts";
import { isLabel } from "../../src/platform/schema/label.ts";
import { sized } from "../support/run.ts";

const byName = "csi:\n  - driver: disk.example\n    policy: pod\n";
const bySocket = "csi:\n  - { listen: /a, upstream: /b, fsGroupPolicy: File, policy: always,\n";
const many = (name) => JSON.stringify(Array.from({ length: 200 }, (_, at) => name + at));

it.each([
  ["exclude: [/lost+found]", "line 4: csi[0].exclude[0]: may leave the tree"],
  ["exclude: [a, ../x]", "line 4: csi[0].exclude[1]: may leave the tree"],
  ["exclude: [.]", "line 4: csi[0].exclude[0]: is the root itself"],
  ["label: u:r:t:s0:c2000", "line 4: csi[0].label: must be pod, or user:role:type:level"],
  ["label: u:r:t", "line 4: csi[0].label"],
  ["owner: 999", "line 4: csi[0].owner: must be pod or keep"],
  ["idmap: true", "line 4: csi[0].idmap: must be off, group or group-and-owner"],
  ["backgroundAfterSeconds: -1", "line 4: csi[0].backgroundAfterSeconds: must be a number"],
  ["backgroundAfterSeconds: 2s", "line 4: csi[0].backgroundAfterSeconds: must be a number"],
  ["listen: /a", "line 4: csi[0].listen: does not go with driver"],
  ["rules:\n      - exclude: [./]", "line 5: csi[0].rules[0].exclude[0]: is the root itself"],
  ["rules:\n      - namespaces: []", "line 5: csi[0].rules[0].namespaces: matches nothing"],
  ["rules:\n      - namespaces:\n        # - a", "line 5: csi[0].rules[0].namespaces: must be a list"],
  ["rules:\n      - storageClasses:", "line 5: csi[0].rules[0].storageClasses: must be a list"],
  ["rules:\n      - namespaces: [team-*]", "line 5: csi[0].rules[0].namespaces[0]: must be the name"],
  ["rules:\n      - namespace: [a]", "did you mean namespaces?"],
  ["rules:\n      - modes: keep\n      - namespaces: [a]", "line 6: csi[0].rules[1]: is never reached"],
  [
    `exclude: ${many("a")}\n    rules:\n      - exclude: ${many("b")}`,
    "line 6: csi[0].rules[0].exclude: with",
  ],
])("refuses %j, with its line", (lines, message) => {
  expect(() => parseConfig(`${byName}    ${lines}\n`, "file")).toThrow(message);
});

it.each([
  "owner: pod",
  "allowAttributes: [owner]",
  "rules: [{ namespaces: [a] }]",
  "rules: [{ policy: pod }]",
])("refuses %s without a kubernetes section", (key) => {
  expect(() => parseConfig(`${bySocket}      ${key} }`, "file")).toThrow(
    /line 3.*needs a kubernetes section/,
  );
  expect(parseConfig(`${bySocket}      ${key} }\nkubernetes: {}`, "file").csi).toHaveLength(1);
});

it("needs nothing but a driver's name and a policy", () => {
  expect(kubernetesOf(parseConfig(byName, "file"))).toEqual({});
});

it.each([
  [
    { idmap: false, backgroundAfterSeconds: false },
    { idmap: "off", backgroundAfterSeconds: "off" },
  ],
  [{ backgroundAfterSeconds: "0.5" }, { backgroundAfterSeconds: 0.5 }],
  [{ backgroundAfterSeconds: 0 }, { backgroundAfterSeconds: 0 }],
])("reads %j", (given, read) => {
  const text = stringify({ csi: [{ driver: "disk.example", policy: "pod", ...given, rules: [given] }] });
  expect(parseConfig(text, "file").csi).toMatchObject([{ ...read, rules: [read] }]);
});

it("takes exactly the labels that the engine takes", () => {
  const number = fc.oneof(
    { arbitrary: fc.nat(5), weight: 12 },
    { arbitrary: fc.constantFrom("01", "", 1023, 1024), weight: 1 },
  );
  const span = fc.array(number, { minLength: 1, maxLength: 2 }).map((ends) => `c${ends.join(".c")}`);
  const level = fc
    .tuple(number, fc.array(span, { maxLength: 2 }))
    .map(([sensitivity, spans]) => `s${sensitivity}${spans.length > 0 ? ":" : ""}${spans}`);
  const label = fc
    .tuple(
      fc.constantFrom("u:r:t:", "a_u:b.r:c-t:", "u:r:t:", "u:r:", "1:r:t:"),
      fc.array(level, { maxLength: 2 }),
    )
    .map(([start, levels]) => start + levels.join("-"));
  const verdicts = fc.sample(label, { seed: 11, numRuns: sized(3000, 200_000) }).map((text) => {
    expect([text, isLabel(text)]).toEqual([text, engine().canonicalLabel(text) !== undefined]);
    return isLabel(text);
  });
  expect(new Set(verdicts).size).toBe(2);
});
