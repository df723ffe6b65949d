// Debian's PostgreSQL, as a pod's process.
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { asUser } from "./engine.ts";
import type { Need } from "./needs.ts";

const versions = "/usr/lib/postgresql";
const bin = (existsSync(versions) ? readdirSync(versions) : [])
  .map((version) => join(versions, version, "bin"))
  .findLast((directory) => existsSync(join(directory, "postgres")));

export const postgres: Need = () => (bin ? undefined : "needs Debian's postgresql");

export const postgresProgram = (name: string): string => join(bin, name);

export const postgresCommand = ({ user, fsGroup }, name: string, ...args: string[]): string[] => [
  ...asUser(user, fsGroup),
  postgresProgram(name),
  ...args,
];
