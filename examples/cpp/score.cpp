// Runs the OpenVINO engine of a folder that `hanet handover` wrote, and prints a table for `hanet verify --scores`.
//
//   score FOLDER PICTURE... > scores.csv

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>

#include <nlohmann/json.hpp>
#include <opencv2/imgproc.hpp>
#include <openvino/openvino.hpp>
#define STB_IMAGE_IMPLEMENTATION
#include <stb_image.h>

namespace fs = std::filesystem;

// The engine takes RGB. OpenCV's own readers and cameras give BGR, which cv::cvtColor must turn first.
cv::Mat read_rgb(const fs::path& file) {
    int width, height, channels;
    std::unique_ptr<stbi_uc, void (*)(void*)> pixels(stbi_load(file.c_str(), &width, &height, &channels, 3), std::free);
    if (!pixels) throw std::runtime_error(file.string() + " cannot be read: " + stbi_failure_reason());
    return cv::Mat(height, width, CV_8UC3, pixels.get()).clone();
}

class Scorer {
  public:
    explicit Scorer(const fs::path& folder) {
        std::ifstream text(folder / "contract.json");
        if (!text) throw std::runtime_error(folder.string() + " has no contract.json");
        contract_ = nlohmann::json::parse(text);
        if (contract_.contains("models")) throw std::runtime_error("it holds several models: give the folder of one");
        if (contract_["engine"]["backend"] != "openvino") throw std::runtime_error("its engine is not OpenVINO's");
        std::ifstream engine(folder / contract_["engine"]["file"].get<std::string>(), std::ios::binary);
        // Left to itself, OpenVINO computes in 16 bits where it can, which is not what was verified.
        request_ = core_.import_model(engine, "CPU", ov::hint::inference_precision(ov::element::f32)).create_infer_request();

        const auto& tests = contract_["test_frames"];
        for (const auto& test : tests["expected"]) {
            const double error = log_odds(read_rgb(folder / test["file"].get<std::string>())) - test["log_odds"].get<double>();
            if (!(std::abs(error) <= tests["log_odds_tolerance"].get<double>()))
                throw std::runtime_error("a test frame is off by " + std::to_string(error) + ": the engine is for " +
                                         contract_["engine"]["processor"].get<std::string>());
        }
    }

    double score(cv::Mat picture) {
        if (const auto& crop = contract_["preprocessing"]["crop"]; !crop.is_null()) {
            cv::Rect box;
            std::sscanf(crop.get<std::string>().c_str(), "%d,%d,%d,%d", &box.x, &box.y, &box.width, &box.height);
            picture = picture(box);
        }
        return 1 / (1 + std::exp(-log_odds(picture)));
    }

    double threshold() const { return contract_["threshold"]; }

  private:
    double log_odds(const cv::Mat& picture) {
        const int size = contract_["preprocessing"]["size"], side = std::min(picture.rows, picture.cols);
        const bool bilinear = contract_["preprocessing"]["scaling"] == "bilinear";
        cv::Mat square = picture(cv::Rect((picture.cols - side) / 2, (picture.rows - side) / 2, side, side));
        while (bilinear && square.rows >= 2 * size) {
            const int half = square.rows / 2;
            cv::resize(square(cv::Rect(0, 0, 2 * half, 2 * half)), square, {half, half}, 0, 0, cv::INTER_AREA);
        }
        // The mask and the normalisation are inside the engine, so the pixels go in as they are.
        cv::Mat frame(size, size, CV_8UC3, request_.get_tensor("frame").data());
        cv::resize(square, frame, frame.size(), 0, 0, bilinear || side < size ? cv::INTER_LINEAR : cv::INTER_AREA);
        request_.infer();
        const float* logits = request_.get_tensor("logits").data<float>();
        const auto& shifts = contract_["tensors"]["class_shifts"];
        if (shifts.empty()) return double(logits[1]) - logits[0];
        // Each class has a threshold of its own, and its shift brings that to the model's.
        const std::vector<std::string> names = contract_["classes"]["names"];
        double highest = -INFINITY;
        for (size_t own = 0; own < names.size(); ++own) {
            if (!shifts.contains(names[own])) continue;
            double against = 0;
            for (size_t other = 0; other < names.size(); ++other)
                if (other != own) against += std::exp(double(logits[2 + other]) - logits[2 + own]);
            const double odds = contract_["classes"]["multi_label"] ? logits[2 + own] : -std::log(against);
            if (std::isnan(odds)) return odds;
            highest = std::max(highest, odds + shifts[names[own]].get<double>());
        }
        return highest;
    }

    nlohmann::json contract_;
    ov::Core core_;
    ov::InferRequest request_;
};

int main(int count, char** arguments) try {
    if (count < 2) throw std::runtime_error("usage: score FOLDER PICTURE...");
    Scorer scorer(arguments[1]);
    std::cout << "file,score,at_threshold\n" << std::setprecision(12);
    for (int place = 2; place < count; ++place) {
        const double score = scorer.score(read_rgb(arguments[place]));
        std::cout << std::quoted(arguments[place], '"', '"') << ',' << score << ',' << (score >= scorer.threshold()) << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
}
