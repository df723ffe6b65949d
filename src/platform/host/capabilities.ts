import { readFileSync } from "node:fs";

/** From linux/capability.h. */
const bits = {
  CAP_CHOWN: 0n,
  CAP_DAC_OVERRIDE: 1n,
  CAP_FOWNER: 3n,
  CAP_FSETID: 4n,
  CAP_SETGID: 6n,
  CAP_SETUID: 7n,
  CAP_SYS_ADMIN: 21n,
  CAP_LEASE: 28n,
} as const;
export type Capability = keyof typeof bits;

export function hasCapability(capability: Capability): boolean {
  const effective = /^CapEff:\s*([0-9a-f]+)$/m.exec(readFileSync("/proc/self/status", "latin1"))?.[1] ?? "0";
  return ((BigInt(`0x${effective}`) >> bits[capability]) & 1n) === 1n;
}
