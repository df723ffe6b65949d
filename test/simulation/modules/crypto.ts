// Stands in for node:crypto, so that a history has no real chance in it.
export { createHash, X509Certificate } from "node:crypto";

let count = 0;

export const randomUUID = (): string => `job-${++count}`;
export const randomBytes = (length: number): Buffer => Buffer.alloc(length);
