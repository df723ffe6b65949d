// One guest serves every file in cases/. Each exports a default function that declares its tests.
import { readdirSync } from "node:fs";
import { afterAll, beforeAll, describe } from "vitest";
import { whyNoGuest } from "../guest/guest.ts";
import { describeWith, program } from "../support/needs.ts";
import { NfsLab } from "./lab.ts";

const names = readdirSync(`${import.meta.dirname}/cases`).map((file) => file.replace(/\.ts$/, ""));
const suites = await Promise.all(
  names.map(async (name) => ({ name, declare: (await import(`./cases/${name}.ts`)).default })),
);

describeWith([whyNoGuest, program("tc")], "NFS", () => {
  let lab: NfsLab;
  beforeAll(async () => {
    lab = await NfsLab.boot();
  });
  afterAll(() => lab?.guest.stop());

  for (const { name, declare } of suites) describe(name, () => declare(() => lab));
});
