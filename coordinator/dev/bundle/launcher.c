/* Start the bundle's Python with the bundle's own loader and libraries, wherever it is mounted.
 *
 * It is linked statically, so it needs nothing of the image. As bin/python it passes its arguments
 * on, and as bin/coordinator it runs that command. It sets no variable that the agent would inherit.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *inside(const char *root, const char *path) {
    return strcat(strcpy(malloc(strlen(root) + strlen(path) + 1), root), path);
}

int main(int count, char **given) {
    static char root[PATH_MAX];
    if (readlink("/proc/self/exe", root, sizeof root - 1) < 0) {
        perror("Error: cannot read /proc/self/exe");
        return 126;
    }
    int is_python = strcmp(strrchr(root, '/'), "/python") == 0;
    for (int parts = 0; parts < 2 && strrchr(root, '/'); parts++) *strrchr(root, '/') = '\0';

    char **arguments = calloc(count + 10, sizeof *arguments), **next = arguments;
    *next++ = inside(root, "/lib/ld.so");
    *next++ = "--library-path";
    *next++ = inside(root, "/lib");
    *next++ = "--argv0";
    *next++ = inside(root, "/bin/python");
    *next++ = inside(root, "/lib/interpreter");
    if (!is_python) {
        *next++ = "-I";
        *next++ = "-m";
        *next++ = "coordinator";
    }
    for (int place = 1; place < count; place++) *next++ = given[place];
    execv(arguments[0], arguments);
    perror(arguments[0]);
    return 126;
}
