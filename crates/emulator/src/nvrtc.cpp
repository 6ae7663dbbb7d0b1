// Compiles kernels with the host's compiler, against threads.h. The "machine code" is the path of the library.

#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

namespace {

enum { SUCCESS, COMPILATION_FAILED = 6 };

struct Program { std::string source, log, library; };

// A line for each kernel, by which the driver calls it.
std::string launchers(const std::string &source) {
    const std::string mark = "__global__ void", bounds = " __launch_bounds__";
    std::string lines = "static bool is_bfloat() { return BF16; }\n";
    for (size_t at = 0; (at = source.find(mark, at)) != source.npos;) {
        at += mark.size();
        std::string most = "1024";
        if (source.compare(at, bounds.size(), bounds) == 0)
            most = std::to_string(std::stoi(source.substr(at + bounds.size() + 1, 8))), at = source.find(')', at) + 1;
        lines += "LAUNCHER(" + source.substr(at, source.find('(', at) - at) + ", " + most + ")\n";
    }
    return lines;
}

int give(const std::string &text, char *out) { return strcpy(out, text.c_str()), SUCCESS; }

}  // namespace

extern "C" {

int nvrtcCreateProgram(Program **program, const char *source, const char *, int, const char **, const char **) {
    return *program = new Program{source, "", ""}, SUCCESS;
}

int nvrtcCompileProgram(Program *program, int, const char **) {
    const std::string stem = FOLDER "/kernels-" + std::to_string(std::hash<std::string>()(program->source));
    // Locked, since tests that run at once want the same library.
    const std::string command =
        "export PATH='" SEARCH_PATH "'; s='" + stem + "'; exec 9>\"$s.lock\"; flock 9; cat >\"$s.cpp\"; [ -e \"$s.so\" ] || {"
        " c++ -std=c++20 -O1 -march=native -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE -fno-gnu-unique"
        " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -include '" FOLDER "/threads.h'"
        " \"$s.cpp\" -o \"$s.new\" 2>\"$s.log\" && mv \"$s.new\" \"$s.so\"; }";
    FILE *compiler = popen(command.c_str(), "we");
    fputs((program->source + launchers(program->source)).c_str(), compiler);
    const int status = pclose(compiler);
    std::ifstream log(stem + ".log");
    program->log.assign(std::istreambuf_iterator<char>(log), {}), program->library = stem + ".so";
    return status ? COMPILATION_FAILED : SUCCESS;
}

int nvrtcGetProgramLogSize(Program *program, size_t *size) { return *size = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program *program, char *out) { return give(program->log, out); }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return *size = program->library.size() + 1, SUCCESS; }
int nvrtcGetCUBIN(Program *program, char *out) { return give(program->library, out); }
int nvrtcDestroyProgram(Program **program) { return delete *program, SUCCESS; }

}
