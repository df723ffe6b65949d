export type { JobRecord } from "../jobs/listing.ts";
export { cancelJob, listJobs, remoteCheck, remotePrepare, remoteUsage } from "./operations.ts";
