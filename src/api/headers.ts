/** "DEV:INO" of the request's path as the client sees it. The daemon refuses if it sees another inode. */
export const inodeHeader = "volready-inode";
