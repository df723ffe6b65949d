import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { parse } from "yaml";
import { configSchema } from "../../src/platform/config/schema.ts";
import { projectRoot } from "../support/run.ts";

const read = (name: string) => readFileSync(join(projectRoot, name), "utf8");

it("the example config sets nothing as shipped, and is valid with every example turned on", () => {
  const example = read("systemd/config.yaml");
  expect(parse(example)).toBeNull();
  const config = configSchema.parse(parse(example.replace(/^#(?=\w| {2})/gm, "")));
  expect(config).toMatchObject({ metrics: { listen: "127.0.0.1:9846" }, csi: [{ policy: "pod" }] });
});

it("the lock file ties nobody to one registry", () => {
  expect(read("package-lock.json")).not.toContain('"resolved"');
});
