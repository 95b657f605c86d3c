// Renders the views on its standard input, so that a build for another processor can be tested without its Python.
// A request is a View, a height, a width and a length, all int32, then the file. An answer is `done`, then the pixels.
#include <stdio.h>

#include "exports.h"

int main(void) {
    struct {
        View view;
        int32_t height, width, length;
    } request;
    while (fread(&request, sizeof request, 1, stdin)) {
        size_t out_bytes = 3 * request.height * request.width;
        uint8_t *data = malloc(request.length), *out = calloc(out_bytes, 1);
        const uint8_t *file = data;
        int64_t length = fread(data, 1, request.length, stdin);
        EntryPoint *none = NULL;
        bool done;
        render(1, &file, &length, &none, &request.view, 1, &(Target){request.height, request.width, out}, &(int64_t){0},
               &done);
        putchar(done);
        fwrite(out, 1, out_bytes, stdout);
        free(data);
        free(out);
    }
}
